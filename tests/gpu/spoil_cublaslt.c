// A cuBLASLt with a planted bug. It is linked to the real one, and passes on every call. With EPILOGUE, the
// attribute OUTPUT points to an output, and BY says what happens to that:
//   "race"      every third call ends by overwriting its first two bytes
//   "overrun"   every call ends by overwriting the two bytes before it
//   "omission"  every call writes it elsewhere
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { EPILOGUE_ATTRIBUTE = 7 };
typedef void *P;
int cublasLtMatmulDescGetAttribute(P, int, P, size_t, size_t *);
int cublasLtMatmulDescSetAttribute(P, int, P, size_t);

static P driver(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

int cublasLtMatmul(P handle, P operation, P alpha, P a, P of_a, P b, P of_b, P beta, P c, P of_c, P d, P of_d, P algorithm,
                   P workspace, size_t workspace_bytes, P stream) {
  static unsigned calls;
  static char *elsewhere;
  const char *by = BY;
  int epilogue = 0;
  char *output = NULL;
  size_t written;
  cublasLtMatmulDescGetAttribute(operation, EPILOGUE_ATTRIBUTE, &epilogue, sizeof epilogue, &written);
  if (epilogue == EPILOGUE) cublasLtMatmulDescGetAttribute(operation, OUTPUT, &output, sizeof output, &written);
  if (output && !strcmp(by, "omission")) {
    if (!elsewhere && ((int (*)(char **, size_t))driver("cuMemAlloc_v2"))(&elsewhere, 256 << 20)) abort();
    cublasLtMatmulDescSetAttribute(operation, OUTPUT, &elsewhere, sizeof elsewhere);
  }
  const int status = ((__typeof__(&cublasLtMatmul))dlsym(RTLD_NEXT, "cublasLtMatmul"))(
      handle, operation, alpha, a, of_a, b, of_b, beta, c, of_c, d, of_d, algorithm, workspace, workspace_bytes, stream);
  char *spoiled = !output ? NULL : !strcmp(by, "overrun") ? output - 2 : !strcmp(by, "race") && ++calls % 3 == 0 ? output : NULL;
  if (spoiled && !status) ((int (*)(P, int, size_t, P))driver("cuMemsetD8Async"))(spoiled, 0x4b, 2, stream);
  return status;
}
