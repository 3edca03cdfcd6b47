// NCCL's calls. As on GPUs, an operation holds up its stream and its communicator until every peer has started its own.
#include <algorithm>
#include <random>

#include "messages.h"
#include "streams.h"

static const char* const TRANSFER = "transfer";
static thread_local int group_depth;
static thread_local std::vector<Operation> grouped;

static size_t bytes_of(size_t count, ncclDataType_t type) {
  switch (type) {
    case ncclFloat16:
    case ncclBfloat16: return 2 * count;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4 * count;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8 * count;
    default: return count;
  }
}

// A group's sends and receives on one communicator become one operation.
static void add_to_group(const Operation& operation) {
  for (auto& other : grouped) {
    if (other.comm != operation.comm || other.kind != TRANSFER || operation.kind != TRANSFER) continue;
    other.sends.insert(other.sends.end(), operation.sends.begin(), operation.sends.end());
    other.receives.insert(other.receives.end(), operation.receives.begin(), operation.receives.end());
    return;
  }
  grouped.push_back(operation);
}

static ncclResult_t start(Operation operation) {
  if (group_depth) {
    add_to_group(operation);
    return ncclSuccess;
  }
  count("collectives");
  Work work{[operation]() mutable { return computes ? advance(operation) : echo(operation); }};
  work.chain = &operation.comm->last;
  return enqueue(operation.stream, work) ? ncclUnhandledCudaError : ncclSuccess;
}

static ncclResult_t start_reducing(Operation operation, void* into, ncclDataType_t type, ncclRedOp_t reduction) {
  operation.reduce_into = (char*)into;
  operation.type = type;
  operation.reduction = reduction;
  return start(operation);
}

// Part r of `from` goes to rank r, and part r of `to` comes from it. With a stride of 0, all get the same part.
static Operation exchange(const char* kind, ncclComm* comm, cudaStream_t stream, const void* from, size_t from_stride,
                          void* to, size_t bytes) {
  Operation operation{comm, stream, kind};
  for (int rank = 0; rank < comm->size; rank++) {
    operation.sends.push_back({rank, (char*)from + rank * from_stride, bytes});
    operation.receives.push_back({rank, (char*)to + rank * bytes, bytes});
  }
  return operation;
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  sprintf(id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

// The host blocks until every rank has joined.
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  count("communicators");
  *comm = new ncclComm{id.internal, rank, size};
  if (!computes) return ncclSuccess;
  char nothing;
  Operation meeting = exchange("init", *comm, nullptr, &nothing, 0, &nothing, 0);
  for (int rings = doorbell_rings(); !advance(meeting); rings = doorbell_rings()) await_doorbell(rings);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!some_graph_holds(&comm->last)) return ncclSuccess;
  fprintf(stderr, "simulated NCCL: a graph still holds a communicator that is being ended, so NCCL would hang\n");
  abort();
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclCommDestroy(comm); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  ncclResult_t result = ncclSuccess;
  if (--group_depth) return result;
  for (auto& operation : grouped) result = std::max(result, start(operation));
  grouped.clear();
  return result;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t comm, cudaStream_t stream) {
  return start_reducing(exchange("all-reduce", comm, stream, from, 0, to, bytes_of(count, type)), to, type, reduction);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                               ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  return start_reducing(exchange("reduce-scatter", comm, stream, from, bytes, to, bytes), to, type, reduction);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t reduction, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  Operation operation = exchange("reduce", comm, stream, from, 0, to, bytes_of(count, type));
  operation.sends = {operation.sends[root]};
  if (comm->rank != root) operation.receives.clear();
  return start_reducing(operation, to, type, reduction);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return start(exchange("all-gather", comm, stream, from, 0, to, bytes_of(count, type)));
}

ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  return start(exchange("all-to-all", comm, stream, from, bytes, to, bytes));
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  Operation operation = exchange("broadcast", comm, stream, from, 0, to, bytes);
  operation.receives = {{root, (char*)to, bytes}};
  if (comm->rank != root) operation.sends.clear();
  return start(operation);
}

ncclResult_t ncclBcast(void* at, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(at, at, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return start({comm, stream, TRANSFER, {{peer, (char*)from, bytes_of(count, type)}}});
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return start({comm, stream, TRANSFER, {}, {{peer, (char*)to, bytes_of(count, type)}}});
}
}
