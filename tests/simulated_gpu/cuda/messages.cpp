// Carries messages between ranks, as files in shared memory.
//
// Ranks that disagree on an operation's kind or size abort, where GPUs would hang or corrupt memory.
#include "messages.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>

// Counts and flags stay plausible without values. Larger messages are not worth the time.
static const size_t MOST_ECHOED = 1 << 16;

struct Bf16 {
  uint16_t bits;

  Bf16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, sizeof wide);
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to the nearest, ties to even
  }

  operator float() const {
    uint32_t wide = bits << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
  }
};

template <class T>
static void reduce_as(const Operation& operation, const std::vector<std::string>& parts) {
  for (size_t index = 0; index < parts[0].size() / sizeof(T); index++) {
    T total = ((const T*)parts[0].data())[index];
    for (size_t rank = 1; rank < parts.size(); rank++) {
      T value = ((const T*)parts[rank].data())[index];
      switch (operation.reduction) {
        case ncclMax: total = total > value ? total : value; break;
        case ncclMin: total = total < value ? total : value; break;
        case ncclProd: total = T(total * value); break;
        default: total = T(total + value);
      }
    }
    ((T*)operation.reduce_into)[index] = operation.reduction == ncclAvg ? T(total / T(parts.size())) : total;
  }
}

static void reduce(const Operation& operation, const std::vector<std::string>& parts) {
  switch (operation.type) {
    case ncclFloat32: return reduce_as<float>(operation, parts);
    case ncclFloat64: return reduce_as<double>(operation, parts);
    case ncclFloat16: return reduce_as<_Float16>(operation, parts);
    case ncclBfloat16: return reduce_as<Bf16>(operation, parts);
    case ncclInt64:
    case ncclUint64: return reduce_as<int64_t>(operation, parts);
    case ncclInt32:
    case ncclUint32: return reduce_as<int32_t>(operation, parts);
    case ncclInt8: return reduce_as<int8_t>(operation, parts);
    default: return reduce_as<uint8_t>(operation, parts);
  }
}

static std::string file_name(const ncclComm& comm, int from, int to, long number) {
  std::string name = setting("SIMGPU_FOLDER", "/dev/shm") + "/" + comm.name;
  for (long part : {long(from), long(to), number}) name += "." + std::to_string(part);
  return name;
}

static bool file_exists(const Message& message) { return access(message.file.c_str(), F_OK) == 0; }

static void begin(Operation& operation) {
  ncclComm& comm = *operation.comm;
  for (auto& message : operation.sends) {
    message.file = file_name(comm, comm.rank, message.peer, comm.sent[message.peer]++);
    std::string unfinished = message.file + "~";
    (std::ofstream(unfinished) << operation.kind << '\n').write(message.at, message.bytes);
    rename(unfinished.c_str(), message.file.c_str());
  }
  for (auto& message : operation.receives)
    message.file = file_name(comm, message.peer, comm.rank, comm.received[message.peer]++);
  operation.started = true;
  ring_doorbell();
}

// Reads the message and removes its file, which tells the sender that it has arrived.
static std::string take(const Operation& operation, Message& message) {
  struct stat status;
  stat(message.file.c_str(), &status);
  std::ifstream file(message.file);
  std::string kind;
  std::getline(file, kind);
  std::string data(status.st_size - kind.size() - 1, 0);
  file.read(data.data(), data.size());
  if (kind != operation.kind || data.size() != message.bytes) {
    fprintf(stderr, "simulated NCCL: rank %d is in %s of %zu bytes, and rank %d in %s of %zu\n", operation.comm->rank,
            operation.kind.c_str(), message.bytes, message.peer, kind.c_str(), data.size());
    abort();
  }
  unlink(message.file.c_str());
  message.file.clear();
  ring_doorbell();
  return data;
}

bool advance(Operation& operation) {
  if (!operation.started) begin(operation);
  auto &sends = operation.sends, &receives = operation.receives;
  if (!operation.reduce_into) {
    for (auto& message : receives)
      if (file_exists(message)) memcpy(message.at, take(operation, message).data(), message.bytes);
  } else if (!receives.empty() && std::all_of(receives.begin(), receives.end(), file_exists)) {
    std::vector<std::string> parts;
    for (auto& message : receives) parts.push_back(take(operation, message));
    reduce(operation, parts);
  }
  return std::all_of(receives.begin(), receives.end(), [](auto& message) { return message.file.empty(); }) &&
         std::none_of(sends.begin(), sends.end(), file_exists);
}

bool echo(const Operation& operation) {
  if (operation.sends.empty()) return true;
  const Message& own = operation.sends[0];
  for (auto& message : operation.receives) {
    char* into = operation.reduce_into ? operation.reduce_into : message.at;
    if (message.bytes == own.bytes && own.bytes <= MOST_ECHOED) memmove(into, own.at, own.bytes);
  }
  return true;
}
