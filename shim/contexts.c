// Works in a program's contexts without disturbing it, and notices when one ends.
#include "kernel.h"

Word current_context(void) {
  Word context = 0;
  return DRIVER_CALL(cuCtxGetCurrent, (Word)&context) ? 0 : context;
}

void exchange_capture_mode(int *mode) { DRIVER_CALL(cuThreadExchangeStreamCaptureMode, (Word)mode); }

struct visit begin_visit(Word context) {
  struct visit visit = {.mode = CU_STREAM_CAPTURE_MODE_RELAXED};
  begin_wait();
  if (context != current_context()) {
    visit.error = DRIVER_CALL(cuCtxPushCurrent_v2, context);
    visit.is_pushed = !visit.error;
  }
  exchange_capture_mode(&visit.mode);
  return visit;
}

void end_visit(struct visit visit) {
  Word popped = 0;
  exchange_capture_mode(&visit.mode);
  if (visit.is_pushed) DRIVER_CALL(cuCtxPopCurrent_v2, (Word)&popped);
  end_wait();
}

static bool is_active(Word device) {
  int flags = 0, active = 0;
  return !DRIVER_CALL(cuDevicePrimaryCtxGetState, device, (Word)&flags, (Word)&active) && active;
}

// 0 if it is not active, since to ask for it would then start it.
static Word primary_context(Word device) {
  Word context = 0;
  if (!is_active(device) || DRIVER_CALL(cuDevicePrimaryCtxRetain, (Word)&context, device)) return 0;
  DRIVER_CALL(cuDevicePrimaryCtxRelease_v2, device);
  return context;
}

static void forget_tools(Word context, Word heir) {
  forget_events(context);
  forget_timing_tools(context);
  hand_over_spares(context, heir);
}

CUresult destroy_context(Call *real, Word *args) {
  await_late_fault();
  read_times(args[0]);
  const CUresult result = unload_context(real, args);
  if (!result) forget_tools(args[0], 0);
  return result;
}

// Other threads may be at work in it if it goes on, so nothing is forgotten until its end is known.
static CUresult leave_primary_context(Call *real, Word *args, Word device, bool is_reset) {
  await_late_fault();
  const Word context = primary_context(device);
  if (!context) return may_block(real, args);
  read_times(context);
  pause_traces(context);
  const CUresult result = may_block(real, args);
  if ((is_reset && !result) || !is_active(device)) {
    forget_kernels(context);
    forget_tools(context, 0);
  } else {
    resume_traces(context);
  }
  return result;
}

// Its modules and memory are those of the primary context, which it releases.
CUresult destroy_green_context(Call *real, Word *args) {
  Word context = 0;
  int device = 0;
  if (DRIVER_CALL(cuCtxFromGreenCtx, (Word)&context, args[0])) return may_block(real, args);
  const struct visit visit = begin_visit(context);
  DRIVER_CALL(cuCtxGetDevice, (Word)&device);
  end_visit(visit);
  const Word heir = primary_context((Word)device);
  read_times(context);
  hand_over_kernels(context, heir);
  forget_tools(context, heir);
  return leave_primary_context(real, args, (Word)device, false);
}

// Only the last release ends the context.
CUresult release_primary_context(Call *real, Word *args) { return leave_primary_context(real, args, args[0], false); }
CUresult reset_primary_context(Call *real, Word *args) { return leave_primary_context(real, args, args[0], true); }
