#pragma once

// The server's plan: what it speculates with, and in how much memory.

struct common_models_handler;
struct common_params;

// Makes the plan and writes it into params. The model's files have to be there. Logs the reason if it returns false.
bool server_make_plan(common_params & params);

// for --print-plan: prints what the server would choose, and returns the exit status
int server_print_plan(common_params & params, common_models_handler & handler);
