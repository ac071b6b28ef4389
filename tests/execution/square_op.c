// A delegate plug-in that runs each custom op as y = x * x. So that it builds without LiteRT's
// headers, it declares the leading fields of the structs of LiteRT's stable C interface.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, ALLOW_DYNAMIC_TENSORS = 1, CUSTOM = 32 };

typedef struct { int size, data[]; } Ints;
typedef struct { Ints *inputs, *outputs; } Node;
typedef struct {
  int type;
  float* data;
  Ints* dims;
  float scale;
  int32_t zero_point;
  int allocation_type;
  size_t bytes;
  void* unused[8];
} Tensor;

typedef struct Context Context;
typedef struct Delegate {
  void* data;
  int (*prepare)(Context*, struct Delegate*);
  void* unused_1[3];
  int64_t flags;
  void* unused_2;
} Delegate;
typedef struct {
  void *init, *free;
  int (*prepare)(Context*, Node*);
  int (*invoke)(Context*, Node*);
  void* profiling_string;
  int32_t builtin_code;
  const char* custom_name;
  int version;
  void* unused[3];
} Registration;
struct Context {
  size_t tensor_count;
  int (*execution_plan)(Context*, Ints**);
  Tensor* tensors;
  void* unused_1;
  int (*resize)(Context*, Tensor*, Ints*);
  void* unused_2[2];
  int (*node)(Context*, int, Node**, Registration**);
  int (*replace)(Context*, Registration, const Ints*, Delegate*);
};

static Ints* new_ints(int size, const int* data) {
  Ints* ints = malloc(sizeof(Ints) + size * sizeof(int));
  ints->size = size;
  memcpy(ints->data, data, size * sizeof(int));
  return ints;
}

static int prepare(Context* context, Node* node) {
  const Ints* dims = context->tensors[node->inputs->data[0]].dims;
  Tensor* y = &context->tensors[node->outputs->data[0]];
  return context->resize(context, y, new_ints(dims->size, dims->data));
}

static int invoke(Context* context, Node* node) {
  const Tensor* x = &context->tensors[node->inputs->data[0]];
  Tensor* y = &context->tensors[node->outputs->data[0]];
  for (size_t i = 0; i < x->bytes / sizeof(float); ++i) y->data[i] = x->data[i] * x->data[i];
  return OK;
}

static int claim_custom_ops(Context* context, Delegate* delegate) {
  Ints* plan;
  context->execution_plan(context, &plan);
  Ints* claimed = new_ints(plan->size, plan->data);
  claimed->size = 0;
  for (int i = 0; i < plan->size; ++i) {
    Node* node;
    Registration* found;
    context->node(context, plan->data[i], &node, &found);
    if (found->builtin_code == CUSTOM) claimed->data[claimed->size++] = plan->data[i];
  }
  Registration square = {.prepare = prepare, .invoke = invoke, .custom_name = "Square"};
  int status = context->replace(context, square, claimed, delegate);
  free(claimed);
  return status;
}

Delegate* tflite_plugin_create_delegate(char** keys, char** values, size_t count, void* report) {
  // Without the flag LiteRT prepares every op first, and stops at the custom one.
  static Delegate delegate = {.prepare = claim_custom_ops, .flags = ALLOW_DYNAMIC_TENSORS};
  return &delegate;
}

void tflite_plugin_destroy_delegate(Delegate* delegate) {}
