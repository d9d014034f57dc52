#pragma once

// A folder of sealed files, which only its owner can read, with a limit on their size. Processes can share one.
//
// A file is the tag "ddstate1", the number of its parts, their sizes, an XXH3 of all that with the file's name and the parts,
// and the parts; numbers have 64 bits. It is written under another name and then renamed, on a thread of the folder's own.

#include "common.h"

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

class common_state_folder {
  public:
    const size_t n_bytes_max;

    // Throws if it cannot be made, or kept private.
    common_state_folder(const std::filesystem::path & path, size_t n_bytes_max);

    // finishes the writes
    ~common_state_folder();

    // of the files that are there, or on their way
    std::set<std::string> names();

    // `owner` keeps the parts alive. Waits only while much is still unwritten. A failure is logged, and leaves no file.
    void write(const std::string & name, std::vector<std::string_view> parts, std::shared_ptr<const void> owner);

    // Empty if the file is gone, or damaged, which removes it. Any thread may call it.
    std::vector<common_state_data> read(const std::string & name);

    // The files go in the order of their last use, and at equal times the last by name first.
    void mark_used(std::vector<std::string> names);
    void mark_unwanted(std::vector<std::string> names);

  private:
    void enqueue(std::function<void()> job);
    void work();

    void set_times(std::vector<std::string> names, std::filesystem::file_time_type time);
    void store(const std::string & name, const std::vector<std::string_view> & parts);
    void make_room(size_t n_bytes);

    const std::filesystem::path path;

    std::mutex              mutex;
    std::condition_variable changed;

    std::deque<std::function<void()>> jobs;
    std::map<std::string, size_t>     unwritten;  // and their sizes

    bool is_closing = false;

    // the writer's own
    bool   has_warned = false;
    size_t n_room     = 0;  // that the last look at the folder has left, less what has been written since

    std::thread writer;
};
