// An operation of NCCL, as messages between ranks.
#pragma once
// nccl.h includes these types' headers without using them, and they need a library that PyTorch does not bring.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#include <map>

#include "device.h"

struct ncclComm {
  std::string name;
  int rank, size;
  std::map<int, long> sent, received;  // how many messages, by peer
  NodePtr last;
};

struct Message {
  int peer;
  char* at;
  size_t bytes;
  std::string file;  // is empty once the message has been received
};

struct Operation {
  ncclComm* comm;
  cudaStream_t stream;
  std::string kind;
  std::vector<Message> sends, receives;
  char* reduce_into = nullptr;  // if it is set, the received messages are reduced, in the ranks' order
  ncclDataType_t type;
  ncclRedOp_t reduction;
  bool started = false;
};

// Sends and receives what it can, and says whether the operation is complete.
bool advance(Operation& operation);
// Completes it with no peers, each of which seems to answer with what this rank has sent.
bool echo(const Operation& operation);
