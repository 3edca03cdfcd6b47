// A counter that all ranks share. A rank rings it when it has sent or taken a message, which wakes those that wait.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>

#include "device.h"

static std::atomic<int>& doorbell() {
  static auto shared = [] {
    int file = open((setting("SIMGPU_FOLDER", "/dev/shm") + "/doorbell").c_str(), O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, sizeof(int))) {
      perror("simulated GPU: SIMGPU_FOLDER");
      abort();
    }
    void* memory = mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return (std::atomic<int>*)memory;
  }();
  return *shared;
}

int doorbell_rings() { return doorbell(); }

void ring_doorbell() {
  doorbell()++;
  syscall(SYS_futex, &doorbell(), FUTEX_WAKE, INT_MAX);
}

// It returns after 20 ms at the latest, since this rank's own threads submit work without ringing.
void await_doorbell(int rings_seen) {
  timespec limit{0, 20'000'000};
  syscall(SYS_futex, &doorbell(), FUTEX_WAIT, rings_seen, &limit);
}
