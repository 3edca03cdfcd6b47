// CUDA's streams and events.
#include "streams.h"

#include <utility>

// Null, cudaStreamLegacy and cudaStreamPerThread all name the default stream.
Stream* stream_of(void* handle) { return (size_t)handle <= 2 ? streams[0] : (Stream*)handle; }

cudaError_t fail(cudaError_t error, const std::string& why, Capture* spoiled) {
  fprintf(stderr, "simulated GPU: %s\n", why.c_str());
  if (spoiled) spoiled->invalid = true;
  return last_error = error;
}

cudaError_t enqueue(void* handle, Work work) {
  Guard guard(lock);
  Stream* stream = stream_of(handle);
  work.side = stream != (stream->capture ? stream->capture->origin : streams[0]);
  if (stream->capture) return capture_item(stream, {std::move(work)});
  if (!captures.empty() && (*captures.begin())->thread == std::this_thread::get_id()) count("work_beside_a_capture");
  stream->tails = {submit(std::move(work), stream->tails)};
  return cudaSuccess;
}

void await_all(Guard& guard) {
  std::vector<NodePtr> tails;
  for (Stream* stream : streams) tails.insert(tails.end(), stream->tails.begin(), stream->tails.end());
  await(guard, tails);
}

extern "C" {

int sim_enqueue_closure(void* stream, long number) { return enqueue(stream, {{}, closure_handle(number)}); }

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int priority) {
  Guard guard(lock);
  *handle = (cudaStream_t)streams.emplace_back(new Stream{priority});
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) { return cudaStreamCreateWithPriority(handle, 0, 0); }

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  *priority = stream_of(handle)->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Guard guard(lock);
  Stream* stream = stream_of(handle);
  if (stream->capture)
    return fail(cudaErrorStreamCaptureUnsupported, "the host waits for a capturing stream", stream->capture.get());
  if (auto error = refuse_during_capture("cudaStreamSynchronize")) return error;
  await(guard, stream->tails);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Guard guard(lock);
  Stream* stream = stream_of(handle);
  if (stream->capture)
    return fail(cudaErrorStreamCaptureUnsupported, "a capturing stream is queried", stream->capture.get());
  return all_done(stream->tails) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaDeviceSynchronize() {
  Guard guard(lock);
  if (!captures.empty())
    return fail(cudaErrorStreamCaptureUnsupported, "the host waits for a capturing device", captures.begin()->get());
  await_all(guard);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  *handle = (cudaEvent_t) new Event;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }

// The event itself stays, since a graph may still name it.
cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  Guard guard(lock);
  *(Event*)handle = {};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event_handle, cudaStream_t stream_handle, unsigned flags) {
  Guard guard(lock);
  Event* event = (Event*)event_handle;
  Stream* stream = stream_of(stream_handle);
  if (flags & cudaEventRecordExternal) {
    if (!stream->capture) return fail(cudaErrorIllegalState, "an external record outside a capture");
    return capture_item(stream, {{}, event});
  }
  if (stream->capture) {
    *event = {nullptr, stream->capture, stream->captured};
  } else {
    stream->tails = {submit({}, stream->tails)};
    *event = {stream->tails[0]};
  }
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  Guard guard(lock);
  Event* event = (Event*)handle;
  if (event->capture) return fail(cudaErrorCapturedEvent, "an event of a capture is queried", event->capture.get());
  if (auto error = refuse_during_capture("cudaEventQuery")) return error;
  return all_done({event->node}) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  if (auto error = cudaEventQuery(handle); error && error != cudaErrorNotReady) return error;
  Guard guard(lock);
  await(guard, {((Event*)handle)->node});
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  Guard guard(lock);
  NodePtr first = ((Event*)start)->node, last = ((Event*)end)->node;
  if (!first || !last) return fail(cudaErrorInvalidResourceHandle, "the time of an event that was never recorded");
  if (!first->done || !last->done) return last_error = cudaErrorNotReady;
  *milliseconds = std::max(1e-3, (last->time - first->time) * 1e3);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream_handle, cudaEvent_t event_handle, unsigned flags) {
  Guard guard(lock);
  Event* event = (Event*)event_handle;
  Stream* stream = stream_of(stream_handle);
  Capture* capture = stream->capture.get();
  if (capture && (flags & cudaEventWaitExternal)) return capture_item(stream, {{}, nullptr, event});
  if (!event->capture) {
    if (capture && event->node)
      return fail(cudaErrorStreamCaptureIsolation, "a capture waits for work outside it", capture);
    if (!all_done({event->node})) stream->tails.push_back(event->node);
    return cudaSuccess;
  }
  // The event is part of a capture, which the stream now joins.
  if (event->capture->ended) return fail(cudaErrorInvalidValue, "a wait for an event of a finished capture", capture);
  if (stream == streams[0])
    return fail(cudaErrorStreamCaptureImplicit, "the default stream waits for a capture", event->capture.get());
  if (capture && stream->capture != event->capture)
    return fail(cudaErrorStreamCaptureMerge, "two captures meet", capture);
  stream->capture = event->capture;
  stream->capture->streams.insert(stream);
  stream->captured.insert(stream->captured.end(), event->captured.begin(), event->captured.end());
  return cudaSuccess;
}
}
