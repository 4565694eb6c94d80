// A graph's steps as a list of tasks on raw pointers, and the loop that runs them.
#pragma once

#include <opdeck/binding.h>

#include <deque>

#include "team.h"

namespace opdeck::replay {

inline Tensor shared(AtenTensorHandle handle) {
  AtenTensorHandle own;
  OPDECK_ENSURE(aoti_torch_new_tensor_handle(handle, &own) == 0, "cannot hold a tensor");
  return Tensor(own);
}

class Program : public Recorder {
 public:
  static constexpr int64_t kMoved = -1;

  Program() : Recorder{add_task, next_result, find_scratch} {}
  Program(const Program&) = delete;
  ~Program() { drop_tasks_from(0); }

  // The tasks recorded from now on are one step. `alone` ones bring their own threads.
  void begin_step(const AtenTensorHandle* results, int64_t count, bool alone) {
    starts_.push_back(tasks_.size());
    results_.assign(results, results + count);
    scratch_taken_.assign(scratch_.size(), false);
    alone_ = alone;
  }

  // A run stops at this step, which its caller takes.
  void leave_step_to_caller() {
    drop_tasks_from(starts_.back());
    tasks_.push_back({});
    places_.push_back({static_cast<int64_t>(starts_.size()) - 1, true});
  }

  void watch(const Tensor& tensor) { watched_.push_back({tensor, memory_of(tensor)}); }

  // Returns the first step that was left to the caller or failed, or else the number of steps.
  int64_t run(int64_t step) noexcept {
    for (size_t i = 0; step == 0 && i < watched_.size(); ++i) {
      if (memory_of(watched_[i].first) != watched_[i].second) return kMoved;
    }
    const int64_t steps = starts_.size(), threads = thread_count();
    for (size_t at = step < steps ? starts_[step] : tasks_.size(); at < tasks_.size();) {
      size_t end = at + 1;
      bool wants_team = is_parallel(tasks_[at]);
      for (; end < tasks_.size() && !places_[at].alone && !places_[end].alone; ++end) {
        wants_team |= is_parallel(tasks_[end]);
      }
      at = wants_team && threads > 1 ? run_in_team(at, end, threads) : run_tasks(at, end, nullptr);
      if (at < end) return places_[at].step;
    }
    return steps;
  }

 private:
  struct Place {
    int64_t step;
    bool alone;
  };
  using Memory = std::pair<const void*, int64_t>;

  static bool is_parallel(const Task& task) { return task.items > task.grain; }

  static Memory memory_of(const Tensor& tensor) noexcept {
    int64_t bytes = -1;
    aoti_torch_get_storage_size(tensor.get(), &bytes);
    const void* data = nullptr;
    if (bytes > 0) torch_get_const_data_ptr(tensor.get(), &data);
    return {data, bytes};
  }

  // Stops at a task that fails. The caller repeats its step, and so gets the operator's own error.
  size_t run_tasks(size_t at, size_t end, Team* team) {
    for (; at < end && tasks_[at].run; ++at) {
      const Task& task = tasks_[at];
      const bool is_shared = team && is_parallel(task);
      if (!(is_shared ? team->share(task) : task.run(0, task.items, task.body))) break;
    }
    return at;
  }

  size_t run_in_team(size_t at, size_t end, int64_t threads) {
    const auto leader = std::this_thread::get_id();  // torch's calls need this thread's state
    const bool has_run = succeeds([&] {
      Team team(threads);
      parallel_for(threads, 1, [&](int64_t member, int64_t) {
        if (member == 0) {
          at = run_tasks(at, end, &team);
          team.dismiss();
        } else if (std::this_thread::get_id() != leader) {
          team.help(member);
        }
      });
    });
    return has_run ? at : run_tasks(at, end, nullptr);
  }

  void drop_tasks_from(size_t first) {
    for (size_t i = first; i < tasks_.size(); ++i) {
      if (tasks_[i].release) tasks_[i].release(tasks_[i].body);
    }
    tasks_.resize(first), places_.resize(first);
  }

  static bool add_task(Recorder* recorder, Task task) noexcept {
    auto& self = *static_cast<Program*>(recorder);
    return succeeds([&] {
      self.places_.push_back({static_cast<int64_t>(self.starts_.size()) - 1, self.alone_});
      self.tasks_.push_back(task);  // last, since the program owns the task from here on
    });
  }

  static AtenTensorHandle next_result(Recorder* recorder) noexcept {
    auto& results = static_cast<Program*>(recorder)->results_;
    AtenTensorHandle own = nullptr;
    if (!results.empty()) aoti_torch_new_tensor_handle(results.front(), &own), results.pop_front();
    return own;
  }

  // Steps run one after another, so they share their working memory.
  static char* find_scratch(Recorder* recorder, int64_t bytes) noexcept {
    auto& self = *static_cast<Program*>(recorder);
    size_t i = 0;
    while (i < self.scratch_.size() && (self.scratch_taken_[i] || self.scratch_[i].second < bytes))
      ++i;
    const auto add_scratch = [&] {
      self.scratch_taken_.resize(i + 1);
      self.scratch_.emplace_back(std::unique_ptr<char[]>(new char[bytes]), bytes);
    };
    if (i == self.scratch_.size() && !succeeds(add_scratch)) return nullptr;
    self.scratch_taken_[i] = true;
    return self.scratch_[i].first.get();
  }

  std::vector<Task> tasks_;
  std::vector<Place> places_;
  std::vector<size_t> starts_;
  std::vector<std::pair<Tensor, Memory>> watched_;
  std::vector<std::pair<std::unique_ptr<char[]>, int64_t>> scratch_;
  std::vector<bool> scratch_taken_;
  std::deque<AtenTensorHandle> results_;
  bool alone_ = false;
};

}  // namespace opdeck::replay
