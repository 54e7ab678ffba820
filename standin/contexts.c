// Works in a program's contexts without disturbing it, and notices when one ends.
#include "kernel.h"

Word current_context(void) {
  Word context = 0;
  return DRIVER_CALL(cuCtxGetCurrent, (Word)&context) ? 0 : context;
}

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

CUresult destroy_context(Call *real, Word *args) {
  await_late_fault();
  read_times(args[0]);
  forget_events(args[0]);
  return unload(real, args);
}

CUresult destroy_green_context(Call *real, Word *args) {
  Word context = 0;
  if (is_connected() && !DRIVER_CALL(cuCtxFromGreenCtx, (Word)&context, args[0])) {
    read_times(context);
    forget_events(context);
  }
  return may_block(real, args);
}

static CUresult leave_primary_context(Call *real, Word *args, bool is_reset) {
  if (!is_connected()) return may_block(real, args);
  await_late_fault();
  const Word context = primary_context(args[0]);
  read_times(context);
  const CUresult result = unload(real, args);
  if ((is_reset && !result) || !is_active(args[0])) forget_events(context);
  return result;
}

// Only the last release ends the context.
CUresult release_primary_context(Call *real, Word *args) { return leave_primary_context(real, args, false); }
CUresult reset_primary_context(Call *real, Word *args) { return leave_primary_context(real, args, true); }
