// The simulated device: a graph of nodes that one executor runs, in any order that their dependencies allow.
#pragma once
#include <chrono>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

struct Node;
using NodePtr = std::shared_ptr<Node>;
using Guard = std::unique_lock<std::recursive_mutex>;

// What a node does. With neither a step nor a closure it only marks a place in a stream.
struct Work {
  std::function<bool()> step;     // is polled until it returns true
  std::shared_ptr<long> closure;  // the number of a Python function that computes a kernel's result
  NodePtr* chain = nullptr;       // a communicator's last operation, which this one follows
  bool side = false;              // it is on neither the default stream nor the stream that began its capture

  bool runs() const { return step || closure; }
};

struct Node {
  Work work;
  std::vector<NodePtr> next;
  int blockers = 0;
  bool done = false;
  double time = 0;
};

inline std::string setting(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value ? value : otherwise;
}

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// It guards all state. That state is never destroyed, since other threads call in while the process exits.
inline std::recursive_mutex lock;
// With SIMGPU=shapes kernels do nothing, so all work is done as soon as it is submitted.
inline const bool computes = setting("SIMGPU", "values") != "shapes";
inline const size_t MEMORY_BYTES = std::stod(setting("SIMGPU_GIB", "79")) * (1 << 30);
inline thread_local int current_device;

// device.cpp
NodePtr submit(Work work, std::vector<NodePtr> after);
bool all_done(const std::vector<NodePtr>& nodes);
void await(Guard& guard, std::vector<NodePtr> nodes);
std::shared_ptr<long> closure_handle(long number);
void count(const char* what, long amount = 1);

// doorbell.cpp
int doorbell_rings();
void ring_doorbell();
void await_doorbell(int rings_seen);
