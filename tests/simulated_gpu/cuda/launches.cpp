// Kernel launches through the runtime, the driver and cuBLAS. They are checked and counted, and compute nothing.
#include <cuda.h>

#include "h100.h"
#include "streams.h"

struct LaunchCall {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

static thread_local std::vector<LaunchCall> launch_calls;

static cudaError_t launch(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  bool empty = !grid.x || !grid.y || !grid.z;
  bool too_many_blocks = grid.x > MOST_BLOCKS_X || grid.y > MOST_BLOCKS_YZ || grid.z > MOST_BLOCKS_YZ;
  if (empty || too_many_blocks || block.x * block.y * block.z > MOST_THREADS || shared_bytes > MOST_SHARED_BYTES)
    return fail(cudaErrorInvalidConfiguration, "a launch has an empty or too large grid, block or shared memory");
  count("kernels");
  return enqueue(stream, {});
}

extern "C" {

int sim_launch(void* stream, unsigned x, unsigned y, unsigned z) { return launch({x, y, z}, {}, 0, stream); }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  launch_calls.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  LaunchCall call = launch_calls.back();
  launch_calls.pop_back();
  *grid = call.grid;
  *block = call.block;
  *shared_bytes = call.shared_bytes;
  *stream = call.stream;
  return cudaSuccess;
}

void** __cudaRegisterFatBinary(void* binary) { return new void*(binary); }

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* entry) {
  *kernel = (cudaKernel_t)entry;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3 grid, dim3 block, void**, size_t shared_bytes, cudaStream_t stream) {
  return launch(grid, block, shared_bytes, stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t shared_bytes, cudaStream_t stream) {
  return launch(grid, block, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = MOST_THREADS;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, nullptr, 0, 0);
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  count("loaded_kernels");
  *module = (CUmodule)1;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  *function = (CUfunction)1;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream, void**, void**) {
  return (CUresult)launch({x, y, z}, {block_x, block_y, block_z}, shared_bytes, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction, void**, void**) {
  dim3 grid{c->gridDimX, c->gridDimY, c->gridDimZ}, block{c->blockDimX, c->blockDimY, c->blockDimZ};
  return (CUresult)launch(grid, block, c->sharedMemBytes, c->hStream);
}

// These are the calls into cuBLAS that need an answer. build.py writes the others, and sends matmuls to `sim_matmul`.

int sim_matmul() {
  count("kernels");
  return 0;
}

int cublasCreate_v2(void** handle) {
  Guard guard(lock);
  *handle = new char;
  return refuse_during_capture("cublasCreate") ? 1 : 0;
}

int cublasGetMathMode(void*, int* mode) { return *mode = 0; }
int cublasGetPointerMode_v2(void*, int* mode) { return *mode = 0; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}
}
