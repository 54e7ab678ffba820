// Prepares the kernels of a graph when it is instantiated, and counts their launches when it runs.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { CU_GRAPH_NODE_TYPE_KERNEL = 0, CU_GRAPH_NODE_TYPE_GRAPH = 4 };
enum { BUCKETS = 256 };

static struct graph {
  struct graph *next;
  Word executable;
  size_t count;
  struct member {
    struct kernel *kernel;
    uint32_t nodes;
  } *members;
} *graphs[BUCKETS];

// It is never held in a call of the driver.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

IN_FORKED_CHILD {
  pthread_mutex_init(&lock, NULL);
  memset(graphs, 0, sizeof graphs);
}

static void add_node(struct graph *graph, struct kernel *kernel) {
  if (!kernel) return;
  size_t at = 0;
  while (at < graph->count && graph->members[at].kernel != kernel) at++;
  if (at == graph->count) {
    graph->members = or_die(realloc(graph->members, ++graph->count * sizeof *graph->members));
    graph->members[at] = (struct member){kernel, 0};
    hold_kernel(kernel);
  }
  graph->members[at].nodes++;
}

static void add_nodes(struct graph *graph, Word source) {
  size_t count = 0;
  if (DRIVER_CALL(cuGraphGetNodes, source, 0, (Word)&count) || count == 0) return;
  Word *nodes = or_die(calloc(count, sizeof *nodes));
  if (DRIVER_CALL(cuGraphGetNodes, source, (Word)nodes, (Word)&count)) count = 0;
  for (size_t n = 0; n < count; n++) {
    int type = -1;
    Word child = 0;
    // CUDA_KERNEL_NODE_PARAMS_v2
    struct {
      Word function;
      struct shape shape;
      Word shared_bytes, parameters, extra, kernel, context;
    } node = {0};
    DRIVER_CALL(cuGraphNodeGetType, nodes[n], (Word)&type);
    if (type == CU_GRAPH_NODE_TYPE_KERNEL && !DRIVER_CALL(cuGraphKernelNodeGetParams_v2, nodes[n], (Word)&node))
      add_node(graph, prepare_kernel(node.function ? node.function : node.kernel, node.shape));
    if (type == CU_GRAPH_NODE_TYPE_GRAPH && !DRIVER_CALL(cuGraphChildGraphNodeGetGraph, nodes[n], (Word)&child))
      add_nodes(graph, child);
  }
  free(nodes);
}

static struct graph *prepare_graph(Word source) {
  struct graph *graph = or_die(calloc(1, sizeof *graph));
  add_nodes(graph, source);
  return graph;
}

static void free_graph(struct graph *graph) {
  if (!graph) return;
  for (size_t n = 0; n < graph->count; n++) release_kernel(graph->members[n].kernel);
  free(graph->members);
  free(graph);
}

static struct graph **place_of(Word executable) {
  struct graph **place = &graphs[scattered(executable) % BUCKETS];
  while (*place && (*place)->executable != executable) place = &(*place)->next;
  return place;
}

static void replace(Word executable, struct graph *graph) {
  pthread_mutex_lock(&lock);
  struct graph **place = place_of(executable), *old = *place;
  if (old) *place = old->next;
  if (graph) {
    graph->executable = executable;
    graph->next = *place;
    *place = graph;
  }
  pthread_mutex_unlock(&lock);
  free_graph(old);
}

CUresult instantiate_graph(Call *real, Word *args) {
  struct graph *graph = prepare_graph(args[1]);
  const CUresult result = may_block(real, args);
  if (result) free_graph(graph);
  else replace(*(const Word *)args[0], graph);
  return result;
}

CUresult update_graph(Call *real, Word *args) {
  struct graph *graph = prepare_graph(args[1]);
  const CUresult result = may_block(real, args);
  if (result) free_graph(graph);
  else replace(args[0], graph);
  return result;
}

CUresult destroy_graph(Call *real, Word *args) {
  replace(args[0], NULL);
  return forward(real, args);
}

void count_graph_launch(Word executable) {
  pthread_mutex_lock(&lock);
  const struct graph *graph = *place_of(executable);
  for (size_t n = 0; graph && n < graph->count; n++) count_launches(graph->members[n].kernel, graph->members[n].nodes);
  pthread_mutex_unlock(&lock);
}
