// What the parts of the shim share. A machine that builds stressd need not have
// cuda.h, so the few things that they need of it are spelled out.
#pragma once
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "abi.h"

typedef int CUresult;
enum { CUDA_SUCCESS = 0, CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_NOT_FOUND = 500, CUDA_ERROR_NOT_READY = 600 };

// The driver's functions take integers and pointers, and on 64-bit Linux each is passed as one word.
// So one type serves for all: a function with fewer parameters ignores the rest, and the high half
// of a 32-bit argument is undefined.
typedef uint64_t Word;
typedef CUresult Call(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);
enum { MAX_ARGS = 11 };

// Stands in for a function of the driver, which it calls with `forward`.
typedef CUresult Hook(Call *real, Word *args);

// Defines what a file forgets in a forked child, which has none of its parent's threads, may find
// their locks held, and is a process of its own to the supervisor.
#define IN_FORKED_CHILD                                                                                   \
  static void start_afresh(void);                                                                         \
  __attribute__((constructor)) static void expect_fork(void) { pthread_atfork(NULL, NULL, start_afresh); } \
  static void start_afresh(void)

// libcuda.c
CUresult forward(Call *real, const Word *args);
Call *in_driver(const char *symbol);
// Each place of call looks its function up once.
#define DRIVER_CALL(symbol, ...)                      \
  ({                                                  \
    static Call *_Atomic in_use;                      \
    if (!in_use) in_use = in_driver(#symbol);         \
    forward(in_use, (Word[MAX_ARGS]){__VA_ARGS__});   \
  })
// The stream that the hooked call means, as any function of the driver takes it.
Word named_stream(Word stream);

// contexts.c
Hook destroy_context, destroy_green_context, release_primary_context, reset_primary_context;

// graphs.c
Hook instantiate_graph, update_graph, destroy_graph, destroy_source, destroy_node, update_node;

// handles.c
Hook get_library_module, get_kernel_function, unload_module, unload_library, unload_context;

// launches.c
Hook launch, launch_cooperatively, launch_with_config, launch_graph, may_block, synchronize, query;
void watch_for_late_faults(void);
void await_late_fault(void);
// Reports the result if it is a device exception, and returns it.
CUresult checked(CUresult result);
// Around calls of the driver that may wait for the GPU.
void begin_wait(void);
void end_wait(void);
uint64_t now_ns(void);
static inline uint32_t scattered(uint64_t number) { return number * 0x9e3779b97f4a7c15 >> 32; }

struct activity activity(void);

// libraries.c
// It comes with the program's first call, and not as this library loads: the loader's lock is held then.
void subscribe_if_asked(void);
Hook start_driver;

// modules.c
Hook load_file, load_data, load_data_with_options, load_library, load_library_file, link_data, link_file;

// supervisor.c
extern struct settings settings;
// Whether this process runs under `stressd exec`.
bool is_supervised(void);
void connect_once(void);
bool is_connected(void);
// It was forked and has run no other program since, so it may well leave by `_exit`.
bool is_forked(void);
// Returns false once the other side has gone.
bool transfer_on(int socket, char *bytes, size_t left, bool is_out);
void tell(enum message_kind kind, uint32_t kernel, const void *payload, uint32_t bytes);
// The caller frees the answer.
char *ask(enum message_kind kind, uint32_t kernel, const void *payload, uint32_t bytes, uint32_t *answer_bytes);
bool is_fault(CUresult result);
void report_fault(CUresult error);
void start_thread(void *(*work)(void *));
void *or_die(void *allocated);
