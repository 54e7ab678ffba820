// Made from src/abi, which explains it, by `cargo test abi::header`. Do not edit.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define HAS_SIZE(type, bytes) _Static_assert(sizeof(type) == (bytes), "see src/abi")
#define LIES_AT(type, field, offset) _Static_assert(offsetof(type, field) == (offset), "see src/abi")

#define TABLE_PREFIX "__stressd_sites_"
#define FAULT_CODES 214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721

#define CLOSED_LIBRARIES "libcublas", "libcudnn", "libcudss", "libcufft", "libcurand", "libcusolver", "libcusparse", "libcutensor", "libnpp", "libnvcomp", "libnvinfer", "libnvjpeg", "libcustatevec", "libnvoptix", "libnccl", "libnvshmem"

#define CLOSED_KERNEL_MARKS "cublas", "cudnn", "cudss", "cufft", "cusolver", "cusparse", "custatevec", "cutensor", "nvcomp", "nvinfer", "nvjpeg", "nvshmem", "ncclDev", "ncclKernel", "ncclSym", "nvjet", "xmma", "cutlass3x_", "gemv2N", "gemv2T", "gemvx", "gemm_largek", "splitKreduce", "gen_sequenced", "gen_mtgp", "generate_seed_pseudo", "cudaCDP"

#define MAILBOXES_AT 0x3d5d00000000

#define CAPTURE_VARIABLE "STRESSD_CAPTURE_SOCKET"

#define SANITIZER_LIBRARY_VARIABLE "STRESSD_SANITIZER_LIBRARY"

#define SANITIZER_CALLS_VARIABLE "STRESSD_SANITIZER_CALLS"

enum table_number { TABLE_VERSION = 1, FIRST_FUNC_BASE = 32768, UNNUMBERED = 49152 };

enum size { PLANS = 1024, BANK = 256, STATE_BYTES = 18432, CLOSED_STATE_BYTES = 163840, MAILBOX_BYTES = 49152, MAILBOX_STRIDE = 65536, MAX_READ_BYTES = 4194304, MAIL_PIECE_BYTES = 256, HEARTBEAT_US = 20000 };

enum message_kind { HELLO = 1, KERNEL = 2, REFILL = 3, MAIL = 4, HEARTBEAT = 5, FAULT = 6, UNARMED = 7, TRACE = 8, TIME = 9 };

enum launch_timing { UNTIMED = 0, TIMED_ALONE = 1, TIMED_IN_PASSING = 2 };

enum co_runner_kind { NO_CO_RUNNER = 0, TAKES_SMS = 1, TAKES_DRAM = 2, TAKES_L2 = 3 };

struct table_head {
  uint32_t version;
  uint32_t site_base;
  uint64_t slots;
  uint32_t first_launch;
  uint32_t launches;
  uint32_t slot_bytes;
  uint32_t started;
  uint32_t sites;
  uint32_t calls_bytes;
};
HAS_SIZE(struct table_head, 40);
LIES_AT(struct table_head, version, 0);
LIES_AT(struct table_head, site_base, 4);
LIES_AT(struct table_head, slots, 8);
LIES_AT(struct table_head, first_launch, 16);
LIES_AT(struct table_head, launches, 20);
LIES_AT(struct table_head, slot_bytes, 24);
LIES_AT(struct table_head, started, 28);
LIES_AT(struct table_head, sites, 32);
LIES_AT(struct table_head, calls_bytes, 36);

struct table_rest {
  uint64_t address;
  uint64_t bytes;
};
HAS_SIZE(struct table_rest, 16);
LIES_AT(struct table_rest, address, 0);
LIES_AT(struct table_rest, bytes, 8);

struct slot_addresses {
  uint64_t state;
  uint64_t mailbox;
};
HAS_SIZE(struct slot_addresses, 16);
LIES_AT(struct slot_addresses, state, 0);
LIES_AT(struct slot_addresses, mailbox, 8);

struct mailbox_head {
  uint32_t started;
  uint32_t forced;
  uint32_t queued;
  uint32_t ctas;
  uint32_t threads;
};
HAS_SIZE(struct mailbox_head, 20);
LIES_AT(struct mailbox_head, started, 0);
LIES_AT(struct mailbox_head, forced, 4);
LIES_AT(struct mailbox_head, queued, 8);
LIES_AT(struct mailbox_head, ctas, 12);
LIES_AT(struct mailbox_head, threads, 16);

struct message_head {
  uint32_t kind;
  uint32_t kernel;
  uint32_t bytes;
};
HAS_SIZE(struct message_head, 12);
LIES_AT(struct message_head, kind, 0);
LIES_AT(struct message_head, kernel, 4);
LIES_AT(struct message_head, bytes, 8);

struct settings {
  uint32_t gap_us;
};
HAS_SIZE(struct settings, 4);
LIES_AT(struct settings, gap_us, 0);

struct shape {
  uint32_t grid[3];
  uint32_t block[3];
};
HAS_SIZE(struct shape, 24);
LIES_AT(struct shape, grid, 0);
LIES_AT(struct shape, block, 12);

struct introduction_head {
  uint8_t uuid[16];
  struct shape shape;
  uint32_t error;
};
HAS_SIZE(struct introduction_head, 44);
LIES_AT(struct introduction_head, uuid, 0);
LIES_AT(struct introduction_head, shape, 16);
LIES_AT(struct introduction_head, error, 40);

struct orders {
  uint32_t first_launch;
  uint32_t launches;
  uint32_t slot_bytes;
  uint32_t trace_bytes;
  uint32_t timing;
  uint32_t co_runner;
  uint32_t co_runner_warps;
  uint32_t is_closed;
};
HAS_SIZE(struct orders, 32);
LIES_AT(struct orders, first_launch, 0);
LIES_AT(struct orders, launches, 4);
LIES_AT(struct orders, slot_bytes, 8);
LIES_AT(struct orders, trace_bytes, 12);
LIES_AT(struct orders, timing, 16);
LIES_AT(struct orders, co_runner, 20);
LIES_AT(struct orders, co_runner_warps, 24);
LIES_AT(struct orders, is_closed, 28);

struct activity {
  uint32_t launches;
  uint32_t calls_returned;
  uint32_t launches_since_sync;
  uint32_t waits_for_gpu;
};
HAS_SIZE(struct activity, 16);
LIES_AT(struct activity, launches, 0);
LIES_AT(struct activity, calls_returned, 4);
LIES_AT(struct activity, launches_since_sync, 8);
LIES_AT(struct activity, waits_for_gpu, 12);

struct launch_time {
  uint64_t ns;
  uint64_t bytes;
};
HAS_SIZE(struct launch_time, 16);
LIES_AT(struct launch_time, ns, 0);
LIES_AT(struct launch_time, bytes, 8);

enum request_kind { LOCATE = 1, FIND_VARIABLE = 2, READ_MEMORY = 3, GET_ORIGINAL = 4, GET_INSTRUMENTED = 5, DRAIN = 6, MAKE_LAUNCH = 7 };

enum memory_kind { OWN_MEMORY = 0, MAPPING = 1, FOREIGN_MEMORY = 2 };

struct offered_launch {
  uint64_t stream;
  uint32_t process;
  uint32_t number;
  uint32_t module;
  struct shape shape;
  uint32_t shared_bytes;
  uint32_t cluster[3];
  uint32_t cooperative;
  uint32_t dependent;
  uint32_t error;
  uint32_t introduction_bytes;
  uint32_t parameters;
};
HAS_SIZE(struct offered_launch, 80);
LIES_AT(struct offered_launch, stream, 0);
LIES_AT(struct offered_launch, process, 8);
LIES_AT(struct offered_launch, number, 12);
LIES_AT(struct offered_launch, module, 16);
LIES_AT(struct offered_launch, shape, 20);
LIES_AT(struct offered_launch, shared_bytes, 44);
LIES_AT(struct offered_launch, cluster, 48);
LIES_AT(struct offered_launch, cooperative, 60);
LIES_AT(struct offered_launch, dependent, 64);
LIES_AT(struct offered_launch, error, 68);
LIES_AT(struct offered_launch, introduction_bytes, 72);
LIES_AT(struct offered_launch, parameters, 76);

struct request {
  uint64_t address;
  uint32_t bytes;
  uint32_t kind;
};
HAS_SIZE(struct request, 16);
LIES_AT(struct request, address, 0);
LIES_AT(struct request, bytes, 8);
LIES_AT(struct request, kind, 12);

struct response {
  uint64_t address;
  uint64_t bytes;
  uint32_t error;
  uint32_t memory;
};
HAS_SIZE(struct response, 24);
LIES_AT(struct response, address, 0);
LIES_AT(struct response, bytes, 8);
LIES_AT(struct response, error, 16);
LIES_AT(struct response, memory, 20);
