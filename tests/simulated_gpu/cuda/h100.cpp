// What the runtime, the driver and NVML say about the devices, which are H100 SXMs.
#include "h100.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "device.h"

extern "C" int sim_unknown(const char* name);

static const int CUDA_13 = 13000;

// The runtime and the driver number the attributes alike.
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return MOST_THREADS;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return MOST_BLOCKS_X;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return MOST_BLOCKS_YZ;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return MOST_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    default: return 0;
  }
}

// Stores a call's answer, and returns success.
template <class Status = cudaError_t, class T>
static Status answer(T* into, T value) {
  *into = value;
  return Status(0);
}

static int installed_devices() { return std::stoi(setting("SIMGPU_COUNT", "8")); }

extern "C" {

cudaError_t cudaGetDeviceCount(int* number) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return answer(number, installed_devices());
  int listed = *visible ? std::count(visible, visible + strlen(visible), ',') + 1 : 0;
  return answer(number, std::min(listed, installed_devices()));
}

cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_13); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_13); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return answer(value, attribute(which)); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 1); }

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  snprintf(id, length, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  return answer(highest, -5);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  *p = {};
  strcpy(p->name, "NVIDIA H100 80GB HBM3 (simulated)");
  p->uuid.bytes[0] = p->pciBusID = device + 1;
  p->major = attribute(cudaDevAttrComputeCapabilityMajor);
  p->totalGlobalMem = MEMORY_BYTES;
  p->warpSize = attribute(cudaDevAttrWarpSize);
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  p->maxThreadsPerBlock = MOST_THREADS;
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->maxBlocksPerMultiProcessor = 32;
  for (int dim = 0; dim < 3; dim++) {
    p->maxThreadsDim[dim] = attribute(cudaDevAttrMaxBlockDimX + dim);
    p->maxGridSize[dim] = attribute(cudaDevAttrMaxGridDimX + dim);
  }
  p->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = MOST_SHARED_BYTES;
  p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p->regsPerBlock = p->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  p->cooperativeLaunch = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)+[] { return sim_unknown("a function of the driver"); };
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return answer<CUresult>(context, (CUcontext)1); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer<CUresult>(device, current_device); }
CUresult cuDriverGetVersion(int* version) { return answer<CUresult>(version, CUDA_13); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer<CUresult>(device, index); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return answer<CUresult>(value, attribute(which));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return answer<CUresult>(active, 1);
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  static void* runtime = dlopen("libcudart.so.13", RTLD_LAZY);
  static auto describe = (decltype(&cudaGetErrorString))dlsym(runtime, "cudaGetErrorString");
  return answer<CUresult>(text, describe((cudaError_t)error));
}

int nvmlDeviceGetCount_v2(int* number) { return answer(number, installed_devices()); }

int nvmlDeviceGetCudaComputeCapability(void*, int* major, int* minor) {
  *major = attribute(cudaDevAttrComputeCapabilityMajor);
  return answer(minor, 0);
}
}
