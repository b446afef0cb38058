/* A stand-in for cuBLAS, written from its reference manual. It checks the arguments as the manual says,
 * and computes the column-major product on the host, through the driver. */
#include <cuda.h>
#include <library_types.h>
#include <stdlib.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 1, INVALID_VALUE = 7, MAPPING_ERROR = 11, NOT_SUPPORTED = 15 };
enum { OP_N = 0, OP_T = 1, COMPUTE_32F = 68, COMPUTE_64F = 70, GEMM_DEFAULT = -1 };

static int the_handle;
int calls, last_operand_type;
CUstream last_stream;

int cublasCreate_v2(void **handle) {
    CUcontext context = NULL;
    cuCtxGetCurrent(&context);
    *handle = &the_handle;
    return context && !getenv("CUBLAS_REFUSES") ? SUCCESS : NOT_INITIALIZED;
}

int cublasSetStream_v2(void *handle, CUstream stream) {
    last_stream = stream;
    return handle == &the_handle ? SUCCESS : NOT_INITIALIZED;
}

static size_t width(int type) { return type == CUDA_R_16F ? 2 : type == CUDA_R_32F ? 4 : 8; }

static double value(const void *array, int type, size_t at) {
    if (type == CUDA_R_16F) return ((const _Float16 *)array)[at];
    return type == CUDA_R_32F ? ((const float *)array)[at] : ((const double *)array)[at];
}

/* A copy of a matrix and the gaps between its columns, or null if it overruns its allocation. */
static void *fetch(CUdeviceptr start, int type, int rows, int columns, int leading, size_t *bytes) {
    *bytes = ((size_t)leading * (columns - 1) + rows) * width(type);
    void *copy = malloc(*bytes);
    return cuMemcpyDtoH(copy, start, *bytes) ? NULL : copy;
}

int cublasGemmStridedBatchedEx(void *handle, int transa, int transb, int m, int n, int k, const void *alpha,
                               CUdeviceptr A, int Atype, int lda, long long strideA, CUdeviceptr B, int Btype,
                               int ldb, long long strideB, const void *beta, CUdeviceptr C, int Ctype, int ldc,
                               long long strideC, int batchCount, int computeType, int algo) {
    const int a_rows = transa == OP_N ? m : k, b_rows = transb == OP_N ? k : n;
    const int is_single = computeType == COMPUTE_32F && Ctype == CUDA_R_32F && Atype != CUDA_R_64F;
    const int is_double = computeType == COMPUTE_64F && Ctype == CUDA_R_64F && Atype == CUDA_R_64F;
    if (handle != &the_handle) return NOT_INITIALIZED;
    if ((transa | transb) & ~OP_T || m < 1 || n < 1 || k < 1 || batchCount < 1) return INVALID_VALUE;
    if (lda < a_rows || ldb < b_rows || ldc < m) return INVALID_VALUE;
    if (Atype != Btype || !(is_single || is_double) || algo != GEMM_DEFAULT) return NOT_SUPPORTED;
    calls++, last_operand_type = Atype;
    for (int batch = 0; batch < batchCount; batch++) {
        size_t bytes;
        const CUdeviceptr target = C + batch * strideC * width(Ctype);
        void *a = fetch(A + batch * strideA * width(Atype), Atype, a_rows, transa ? m : k, lda, &bytes);
        void *b = fetch(B + batch * strideB * width(Btype), Btype, b_rows, transb ? k : n, ldb, &bytes);
        void *c = fetch(target, Ctype, m, n, ldc, &bytes);
        if (!a || !b || !c) return MAPPING_ERROR;
        for (size_t j = 0; j < n; j++)
            for (size_t i = 0; i < m; i++) {
                double sum = 0;
                for (size_t p = 0; p < k; p++)
                    sum += value(a, Atype, transa ? p + i * lda : i + p * lda) *
                           value(b, Btype, transb ? j + p * ldb : p + j * ldb);
                sum *= value(alpha, Ctype, 0);
                if (value(beta, Ctype, 0) != 0) sum += value(beta, Ctype, 0) * value(c, Ctype, i + j * ldc);
                if (is_single) ((float *)c)[i + j * ldc] = sum;
                else ((double *)c)[i + j * ldc] = sum;
            }
        cuMemcpyHtoD(target, c, bytes);
        free(a), free(b), free(c);
    }
    return SUCCESS;
}
