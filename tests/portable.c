// One layer through the runtime, for processors that the tests can only emulate or compile for.
#include "runtime.c"
#undef MIN
#include "maths.h"
#include <stdio.h>

enum { M = 23, K = 304, N = 48, TILE_WIDTH = 64 };
static float a[M][K], b[N][K], out[M][N];

__attribute__((noinline)) int activate(char **p, const float *tile, long batch, long row, long row_end, long column, long column_end) {
    for (long i = row; i < row_end; i++)
#pragma omp simd
        for (long j = 0; j < N; j++) out[i][j] = log_f32(exp_f32(tanh_f32(tile[(i - row) * TILE_WIDTH + j])));
    return 0;
}

static long wrong_results(long rows, long columns, long depth) {
    char *pointers[] = {(char *)a, (char *)b};
    Call call = {activate, pointers, 1, (rows + 13) / 14, rows, 14, columns, TILE_WIDTH, depth, TILE_WIDTH, {0, K, 1}, {0, 1, K}};
    long wrong = run(&call, 1, 1, 0, 0, 0, 2);
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++) {
            double sum = 0;
            for (int k = 0; k < depth; k++) sum += a[i][k] * b[j][k];
            wrong += !(__builtin_fabs(out[i][j] - __builtin_tanh(sum)) < 1e-6);
        }
    return wrong;
}

int main(void) {
    for (int k = 0; k < K; k++) {
        for (int i = 0; i < M; i++) a[i][k] = (i * 7 + k * 3) % 11 / 16.0f - 0.3125f;
        for (int j = 0; j < N; j++) b[j][k] = (j * 5 + k * k) % 13 / 16.0f - 0.375f;
    }
    printf("%ld wrong\n", wrong_results(M, 45, 300) + wrong_results(3, N, K));  // in blocks, and as dot products
}
