// The device's memory, which is the host's. New memory holds NaNs, and freed memory faults when it is touched.
#include <cuda.h>
#include <sys/mman.h>

#include <cstring>

#include "streams.h"

struct Region {
  size_t bytes;
  cudaMemoryType type;
};

static const size_t MOST_POISONED = 4 << 20;  // of a region: tests use only the start of a large one
static const size_t MOST_MOVED_WITHOUT_VALUES = 1 << 20;
static const int MAPPING = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

static auto& regions = *new std::map<char*, Region>;
static size_t used_bytes, registered_bytes;
// An operator's own copies on the device are left to the closure that computes its result.
static thread_local bool inside_operator;

static cudaMemoryType type_of(const void* pointer) {
  auto after = regions.upper_bound((char*)pointer);
  if (after == regions.begin()) return cudaMemoryTypeUnregistered;
  auto& [start, region] = *std::prev(after);
  return (char*)pointer < start + region.bytes ? region.type : cudaMemoryTypeUnregistered;
}

static cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType type) {
  Guard guard(lock);
  if (auto error = refuse_during_capture("an allocation")) return error;
  *pointer = nullptr;
  if (!bytes) return cudaSuccess;
  if (type == cudaMemoryTypeDevice) {
    if (used_bytes + bytes > MEMORY_BYTES) return last_error = cudaErrorMemoryAllocation;
    used_bytes += bytes;
  }
  *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAPPING, -1, 0);
  if (computes) memset(*pointer, 0xff, std::min(bytes, MOST_POISONED));
  regions[(char*)*pointer] = {bytes, type};
  return cudaSuccess;
}

static cudaError_t enqueue_step(cudaStream_t stream, std::function<void()> step) {
  return enqueue(stream, {[step] {
                   step();
                   return true;
                 }});
}

extern "C" {

void sim_inside_operator(bool inside) { inside_operator = inside; }

cudaError_t cudaMalloc(void** pointer, size_t bytes) { return allocate(pointer, bytes, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* pointer) {
  Guard guard(lock);
  if (!pointer) return cudaSuccess;
  if (auto error = refuse_during_capture("cudaFree")) return error;
  await_all(guard);
  Region region = regions.extract((char*)pointer).mapped();
  if (region.type == cudaMemoryTypeDevice) used_bytes -= region.bytes;
  mmap(pointer, region.bytes, PROT_NONE, MAPPING | MAP_FIXED, -1, 0);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  Guard guard(lock);
  if (auto error = refuse_during_capture("cudaHostRegister")) return error;
  const char* most = getenv("SIMGPU_PINNED_BYTES");
  if (most && registered_bytes + bytes > strtoull(most, nullptr, 10)) return last_error = cudaErrorMemoryAllocation;
  registered_bytes += bytes;
  regions[(char*)pointer] = {bytes, cudaMemoryTypeHost};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  Guard guard(lock);
  if (auto error = refuse_during_capture("cudaHostUnregister")) return error;
  registered_bytes -= regions.extract((char*)pointer).mapped().bytes;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = MEMORY_BYTES - used_bytes;
  *total = MEMORY_BYTES;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Guard guard(lock);
  *attributes = {type_of(pointer), current_device, (void*)pointer, (void*)pointer};
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void* device_pointer, CUpointer_attribute, CUdeviceptr pointer) {
  Guard guard(lock);
  *(CUdeviceptr*)device_pointer = pointer;
  return type_of((void*)pointer) == cudaMemoryTypeUnregistered ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  Guard guard(lock);
  count("copies");
  bool on_device = type_of(to) == cudaMemoryTypeDevice && type_of(from) == cudaMemoryTypeDevice;
  if ((inside_operator && on_device) || (!computes && bytes > MOST_MOVED_WITHOUT_VALUES)) return enqueue(stream, {});

  bool to_pageable = type_of(to) == cudaMemoryTypeUnregistered;
  bool from_pageable = type_of(from) == cudaMemoryTypeUnregistered;
  bool capturing = stream_of(stream)->capture != nullptr;
  if (capturing && (to_pageable || from_pageable)) count("captured_pageable_copies");
  if (from_pageable && !capturing) {  // CUDA stages the source before the call returns
    auto staged = std::make_shared<std::string>((const char*)from, bytes);
    return enqueue_step(stream, [=] { memcpy(to, staged->data(), bytes); });
  }
  cudaError_t error = enqueue_step(stream, [=] { memmove(to, from, bytes); });
  if (to_pageable && !capturing) await(guard, stream_of(stream)->tails);
  return error;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (auto error = cudaMemcpyAsync(to, from, bytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  count("kernels");
  if (inside_operator || (!computes && bytes > MOST_MOVED_WITHOUT_VALUES)) return enqueue(stream, {});
  return enqueue_step(stream, [=] { memset(pointer, value, bytes); });
}
}
