// Notes what PyTorch's generator hands to a random kernel, so that the kernel's closure can draw from the same.
//
// Every such operator calls CUDAGeneratorImpl::philox_cuda_state, and this library stands in front of that function.
#include <dlfcn.h>

#include <cstdint>
#include <optional>

// It has the layout of at::PhiloxCudaState. During a capture the seed and the offset are addresses on the device.
struct PhiloxState {
  uint64_t seed, offset, offset_in_graph;
  bool captured;
};

#define PHILOX_CUDA_STATE "_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm"

static thread_local std::optional<PhiloxState> first_draw;

PhiloxState philox_cuda_state(void* generator, uint64_t increment) asm(PHILOX_CUDA_STATE);

PhiloxState philox_cuda_state(void* generator, uint64_t increment) {
  static void* pytorch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  static auto original = (decltype(&philox_cuda_state))dlsym(pytorch, PHILOX_CUDA_STATE);
  PhiloxState state = original(generator, increment);
  if (!first_draw) first_draw = state;
  return state;
}

// Gives this thread's first draw since the last call, and says whether there was one.
extern "C" bool sim_take_draw(PhiloxState* state) {
  if (!first_draw) return false;
  *state = *first_draw;
  first_draw.reset();
  return true;
}
