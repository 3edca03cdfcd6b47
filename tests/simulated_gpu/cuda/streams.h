// Streams, events and captures, and how a call into CUDA fails.
#pragma once
#include <cuda_runtime_api.h>

#include <map>
#include <set>
#include <thread>

#include "device.h"

struct Event;
struct Stream;

struct Graph {
  struct Item {
    Work work;
    Event* records = nullptr;  // an external event that each replay records here
    Event* awaits = nullptr;   // an external event that each replay waits for here
    std::vector<int> after;
  };
  std::vector<Item> items;
  std::map<NodePtr*, int> chains;  // each communicator's last item
  NodePtr last_launch;
};

struct Capture {
  unsigned long long id;
  Stream* origin;
  std::thread::id thread;
  cudaStreamCaptureMode mode;
  Graph* graph = new Graph;
  std::set<Stream*> streams;
  bool invalid = false, ended = false;
};

struct Stream {
  int priority = 0;
  std::vector<NodePtr> tails;  // what its next work follows
  std::shared_ptr<Capture> capture;
  std::vector<int> captured;  // the same during a capture, as items of the graph
};

struct Event {
  NodePtr node;
  std::shared_ptr<Capture> capture;
  std::vector<int> captured;
};

inline auto& streams = *new std::vector<Stream*>{new Stream};  // the first is the default stream
inline auto& captures = *new std::set<std::shared_ptr<Capture>>;
inline thread_local cudaError_t last_error;

// streams.cpp
Stream* stream_of(void* handle);
cudaError_t enqueue(void* stream, Work work);
void await_all(Guard& guard);
cudaError_t fail(cudaError_t error, const std::string& why, Capture* spoiled = nullptr);

// graphs.cpp
cudaError_t capture_item(Stream* stream, Graph::Item item);
bool some_graph_holds(NodePtr* chain);
cudaError_t refuse_during_capture(const char* call);
