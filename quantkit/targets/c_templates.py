"""The fixed text of the C source, as `string.Template`s."""

HEADER = """\
// Written by quantkit. This file and its source are plain C, and need no other library.
#ifndef ${NAME}_H_
#define ${NAME}_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// The .tflite file.
#define ${NAME}_TFLITE_SIZE $size
extern const unsigned char ${name}_tflite[${NAME}_TFLITE_SIZE];

$arena_note
#ifndef ${NAME}_ARENA_SIZE
#define ${NAME}_ARENA_SIZE $arena
#endif

#define ${NAME}_RESOURCE_VARIABLE_COUNT $variables
#define ${NAME}_INPUT_COUNT $input_count
#define ${NAME}_OUTPUT_COUNT $output_count
#define ${NAME}_TEST_CALL_COUNT $call_count

// Inputs and outputs, in the interpreter's order: real = SCALE * (value - ZERO_POINT).
// The test arrays hold one call of the freshly loaded model. Those that end in _calls point to
// that call's values and to those of the calls that follow it.

$edges
// The largest difference, in real units, between these outputs and those expected of a call.
float ${name}_test_call_error(int call, const void* const outputs[${NAME}_OUTPUT_COUNT]);
// The same for the first call.
float ${name}_test_error(const void* const outputs[${NAME}_OUTPUT_COUNT]);

#ifdef __cplusplus
}
#endif

#endif  // ${NAME}_H_
"""

HOST_ARENA = """\
// The smallest arena that loads it on a 64-bit host with the reference kernels. A 32-bit board
// needs a little less, and optimized kernels may need more: see arena_used_bytes() there."""

NPU_ARENA = """\
// An estimate from Vela's memory plan: see arena_used_bytes() on the board."""

SOURCE = """\
// Written by quantkit.
#include "$header"

#include <math.h>
#ifndef __cplusplus
#include <stdalign.h>
#endif

alignas(16) const unsigned char ${name}_tflite[] = {
$bytes
};

$test_data
static float worse(float error, float found, float expected, float scale) {
  const float difference = found == expected ? 0.0f : fabsf(found - expected) * scale;
  return difference > error || isnan(difference) ? difference : error;
}

float ${name}_test_call_error(int call, const void* const outputs[${NAME}_OUTPUT_COUNT]) {
  float error = 0.0f;
$comparisons  return error;
}

float ${name}_test_error(const void* const outputs[${NAME}_OUTPUT_COUNT]) {
  return ${name}_test_call_error(0, outputs);
}
"""

COMPARISON = """\
  for (int i = 0; i < ${NAME}_OUTPUT${i}_SIZE; ++i) {
    error = worse(error, (float)((const ${name}_output${i}_t*)outputs[$i])[i],
                  (float)${name}_test_output${i}_calls[call][i], ${NAME}_OUTPUT${i}_SCALE);
  }
"""

INTERPRETER = """\
// Written by quantkit. Needs C++17 and the TFLite Micro sources.
#ifndef ${NAME}_INTERPRETER_H_
#define ${NAME}_INTERPRETER_H_

#include <cmath>
#include <cstring>

#include "$header"
#include "tensorflow/lite/micro/micro_allocator.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"
#include "tensorflow/lite/micro/micro_resource_variable.h"
#include "tensorflow/lite/schema/schema_generated.h"

using ${name}_resolver = tflite::MicroMutableOpResolver<$op_count>;

// Only the ops that the model uses, so that the linker can drop the rest.
inline TfLiteStatus ${name}_add_ops(${name}_resolver& resolver) {
$additions  return kTfLiteOk;
}

// Call once, with an arena of ${NAME}_ARENA_SIZE bytes aligned to 16. Gives nullptr on failure.
inline tflite::MicroInterpreter* ${name}_start(uint8_t* arena, size_t arena_size) {
  static ${name}_resolver resolver;
  if (${name}_add_ops(resolver) != kTfLiteOk) return nullptr;
  tflite::MicroAllocator* allocator = tflite::MicroAllocator::Create(arena, arena_size);
  if (allocator == nullptr) return nullptr;
  tflite::MicroResourceVariables* variables = nullptr;
$variable_setup  const tflite::Model* flatbuffer = tflite::GetModel(${name}_tflite);
  static tflite::MicroInterpreter interpreter(flatbuffer, resolver, allocator, variables);
  return interpreter.AllocateTensors() == kTfLiteOk ? &interpreter : nullptr;
}

// Makes the test calls and gives their largest error, or NAN if one fails. For a model with state
// they must be the first calls, and they advance that state.
inline float ${name}_self_test(tflite::MicroInterpreter& interpreter) {
  float worst = 0.0f;
  for (int call = 0; call < ${NAME}_TEST_CALL_COUNT; ++call) {
$copies    if (interpreter.Invoke() != kTfLiteOk) return NAN;
    const void* const outputs[] = {$results};
    const float error = ${name}_test_call_error(call, outputs);
    if (std::isnan(error)) return error;
    if (error > worst) worst = error;
  }
  return worst;
}

#endif  // ${NAME}_INTERPRETER_H_
"""

VARIABLES = """\
  variables = tflite::MicroResourceVariables::Create(allocator, ${NAME}_RESOURCE_VARIABLE_COUNT);
  if (variables == nullptr) return nullptr;
"""
