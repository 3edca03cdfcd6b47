// CUDA's graphs, with the rules of stream capture.
#include <algorithm>

#include "streams.h"

static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
static auto& executables = *new std::set<Graph*>;

bool some_graph_holds(NodePtr* chain) {
  Guard guard(lock);
  return std::any_of(executables.begin(), executables.end(), [&](Graph* graph) { return graph->chains.count(chain); });
}

// A call that may synchronise is refused in a thread that captures, and in the global mode in all threads.
cudaError_t refuse_during_capture(const char* call) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (auto& capture : captures) {
    bool own = capture->thread == std::this_thread::get_id() && capture->mode != cudaStreamCaptureModeRelaxed;
    bool global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (own || global)
      return fail(cudaErrorStreamCaptureUnsupported, std::string(call) + " during a capture", capture.get());
  }
  return cudaSuccess;
}

cudaError_t capture_item(Stream* stream, Graph::Item item) {
  if (stream->capture->invalid) return last_error = cudaErrorStreamCaptureInvalidated;
  Graph* graph = stream->capture->graph;
  int index = graph->items.size();
  item.after = stream->captured;
  if (NodePtr* chain = item.work.chain) {
    if (graph->chains.count(chain)) item.after.push_back(graph->chains[chain]);
    graph->chains[chain] = index;
  }
  graph->items.push_back(std::move(item));
  stream->captured = {index};
  return cudaSuccess;
}

// Whether the stream that began the capture has waited for all of its work.
static bool is_joined(const Capture& capture) {
  std::vector<bool> joined(capture.graph->items.size());
  for (int tail : capture.origin->captured) joined[tail] = true;
  for (int index = joined.size() - 1; index >= 0; index--) {
    if (!joined[index]) return false;
    for (int before : capture.graph->items[index].after) joined[before] = true;
  }
  return true;
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  static unsigned long long last_id;
  Guard guard(lock);
  Stream* stream = stream_of(handle);
  if (stream == streams[0] || stream->capture) return fail(cudaErrorIllegalState, "this stream cannot begin a capture");
  stream->capture = std::make_shared<Capture>(Capture{++last_id, stream, std::this_thread::get_id(), mode});
  stream->capture->streams.insert(stream);
  captures.insert(stream->capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  Guard guard(lock);
  auto capture = stream_of(handle)->capture;
  *graph = nullptr;
  if (!capture || capture->origin != stream_of(handle))
    return fail(cudaErrorStreamCaptureUnmatched, "this stream began no capture");
  bool joined = is_joined(*capture);
  for (Stream* stream : capture->streams) {
    stream->capture = nullptr;
    stream->captured.clear();
  }
  capture->ended = true;
  captures.erase(capture);
  if (capture->invalid) return last_error = cudaErrorStreamCaptureInvalidated;
  if (!joined) return fail(cudaErrorStreamCaptureUnjoined, "a capture has unjoined work");
  count("captures");
  *graph = (cudaGraph_t)capture->graph;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  Guard guard(lock);
  auto& capture = stream_of(handle)->capture;
  if (dependencies) *dependencies = 0;
  *status = cudaStreamCaptureStatusNone;
  if (!capture) return cudaSuccess;
  *status = capture->invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = capture->id;
  if (graph) *graph = (cudaGraph_t)capture->graph;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* number) {
  *number = ((Graph*)graph)->items.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  Guard guard(lock);
  count("live_graphs");
  *executable = (cudaGraphExec_t) new Graph(*(Graph*)graph);
  executables.insert((Graph*)*executable);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  Guard guard(lock);
  delete (Graph*)graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  Guard guard(lock);
  count("live_graphs", -1);
  executables.erase((Graph*)executable);
  return cudaGraphDestroy((cudaGraph_t)executable);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  Guard guard(lock);
  Graph* graph = (Graph*)executable;
  Stream* stream = stream_of(handle);
  if (stream->capture)
    return fail(cudaErrorStreamCaptureUnsupported, "a graph is replayed during a capture", stream->capture.get());
  count("replays");
  stream->tails.push_back(graph->last_launch);
  NodePtr start = submit({}, stream->tails);
  std::vector<NodePtr> nodes;
  for (auto& item : graph->items) {
    if (!computes && !item.work.step && !item.records) continue;
    std::vector<NodePtr> after{start};
    if (item.awaits) after.push_back(item.awaits->node);
    if (computes)
      for (int before : item.after) after.push_back(nodes[before]);
    Work work = item.work;
    work.side |= stream != streams[0];
    nodes.push_back(submit(std::move(work), after));
    if (item.records) *item.records = {nodes.back()};
  }
  nodes.push_back(start);
  graph->last_launch = submit({}, nodes);
  stream->tails = {graph->last_launch};
  return cudaSuccess;
}
}
