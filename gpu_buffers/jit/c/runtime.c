// Runs a table of calls to generated kernels, makes the matrix products that feed them, and shares both among threads.
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

#define TWOS(i) i, i + 2, i + 4, i + 6
#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 };
#define EVERY_OTHER(i) TWOS(i), TWOS(i + 8), TWOS(i + 16), TWOS(i + 24)
#elif defined(__AVX__)
enum { LANES = 8, VECTORS = 2 };
#define EVERY_OTHER(i) TWOS(i), TWOS(i + 8)
#elif defined(__aarch64__)
enum { LANES = 4, VECTORS = 4 };
#define EVERY_OTHER TWOS
#else
enum { LANES = 4, VECTORS = 2 };
#define EVERY_OTHER TWOS
#endif
// A block of ROWS x WIDTH results stays in registers, and a panel of DEPTH x WIDTH of the right factor in the L1 cache.
enum { ROWS = 6, FEW_ROWS = 5, WIDTH = LANES * VECTORS, DEPTH = WIDTH > 32 ? 128 : 256 };
enum { TILE = 16384, SPINS = 1000, MOST_THREADS = 64 };

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float four __attribute__((vector_size(16), aligned(4)));
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int __attribute__((vector_size(sizeof(a))))){__VA_ARGS__})
#endif
#ifdef __clang__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef struct { long batch, row, column; } Strides;

// A task is one tile of rows x columns of one batch. With a depth, the first two pointers are a product's factors.
typedef struct {
    int (*kernel)(char **pointers, const float *tile, long batch, long row, long row_end, long column, long column_end);
    char **pointers;
    long shared, tasks, rows, row_step, columns, column_step, depth, tile_width;
    Strides left, right;
    long in_pairs;  // each float of the factors stands for two bfloat16
} Call;

// Each size of block is a function of its own, which leaves every register to its loop. Returns the rows that it made.
#define BLOCKS(name, height, vectors, ADD_PRODUCT) \
    __attribute__((noinline)) static long name( \
        float *c, long c_row, const float *a, long a_row, long a_column, const float *b, long b_row, long rows, \
        long depth, int first) { \
        for (long left = rows; left >= height; left -= height, a += height * a_row, c += height * c_row) { \
            vector sums[height][vectors]; \
            const float *x = a, *y = b; \
            EACH(height, vectors) sums[r][v] = (vector){0}; \
            _Pragma("GCC unroll 4") for (long k = depth; k; k--, x += a_column, y += b_row) \
                EACH(height, vectors) ADD_PRODUCT(sums[r][v], x + r * a_row, *(const vector *)(y + v * LANES)); \
            if (!first) EACH(height, vectors) sums[r][v] += *(vector *)(c + r * c_row + v * LANES); \
            EACH(height, vectors) *(vector *)(c + r * c_row + v * LANES) = sums[r][v]; \
        } \
        return rows - rows % height; \
    }
#define EACH(height, vectors) UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < vectors; v++)
#define ALL_BLOCKS(kind, ADD_PRODUCT) \
    BLOCKS(kind##_1_wide, ROWS, 1, ADD_PRODUCT) \
    BLOCKS(kind##_2_wide, ROWS, 2, ADD_PRODUCT) \
    BLOCKS(kind##_full, ROWS, VECTORS, ADD_PRODUCT) \
    BLOCKS(kind##_of_4, 4, VECTORS, ADD_PRODUCT) \
    BLOCKS(kind##_of_2, 2, VECTORS, ADD_PRODUCT) \
    BLOCKS(kind##_of_1, 1, VECTORS, ADD_PRODUCT)
#define OF_FLOATS(sum, x, y) sum += *(x) * (y)
ALL_BLOCKS(blocks, OF_FLOATS)
#ifdef __AVX512BF16__
// As an instruction, since the header of its intrinsic takes longer to compile than this file.
#define OF_PAIRS(sum, x, y) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"((pairs){0} + *(const int *)(x)), "v"(y))
typedef int pairs __attribute__((vector_size(4 * LANES)));
ALL_BLOCKS(pair_blocks, OF_PAIRS)
#define BLOCKS_FOR(call, size) (call->in_pairs ? pair_blocks_##size : blocks_##size)
#else
#define BLOCKS_FOR(call, size) blocks_##size
#endif

// Copies depth x width of the right factor into rows of WIDTH, with zeros after them.
static void pack(float *panel, const float *b, long b_row, long b_column, long depth, long width) {
    long done = 0;
    if (width < WIDTH) memset(panel, 0, depth * WIDTH * sizeof(float));
    if (b_column == 1 && width == WIDTH) {
        for (long k = 0; k < depth; k++)
            for (int v = 0; v < VECTORS; v++) ((vector *)(panel + k * WIDTH))[v] = ((const vector *)(b + k * b_row))[v];
        return;
    }
    if (b_row == 1)
        for (; done + 4 <= width; done += 4) {
            const float *from = b + done * b_column;
            long k = 0;
            for (; k + 4 <= depth; k += 4) {
                four p = *(const four *)(from + k), q = *(const four *)(from + b_column + k);
                four r = *(const four *)(from + 2 * b_column + k), s = *(const four *)(from + 3 * b_column + k);
                four low = SHUFFLE(p, q, 0, 4, 1, 5), high = SHUFFLE(p, q, 2, 6, 3, 7);
                four low2 = SHUFFLE(r, s, 0, 4, 1, 5), high2 = SHUFFLE(r, s, 2, 6, 3, 7);
                float *to = panel + k * WIDTH + done;
                *(four *)to = SHUFFLE(low, low2, 0, 1, 4, 5);
                *(four *)(to + WIDTH) = SHUFFLE(low, low2, 2, 3, 6, 7);
                *(four *)(to + 2 * WIDTH) = SHUFFLE(high, high2, 0, 1, 4, 5);
                *(four *)(to + 3 * WIDTH) = SHUFFLE(high, high2, 2, 3, 6, 7);
            }
            for (; k < depth; k++)
                for (int j = 0; j < 4; j++) panel[k * WIDTH + done + j] = from[j * b_column + k];
        }
    for (long j = done; j < width; j++)
        for (long k = 0; k < depth; k++) panel[k * WIDTH + j] = b[k * b_row + j * b_column];
}

// For a few rows, where both factors lie along k. Each result is summed in lanes, and then across them in pairs.
__attribute__((noinline)) static void dots(float *c, const float *a, const float *b, long b_column, long columns, long depth) {
    for (long j = 0; j < columns; j += LANES) {
        vector sums[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) sums[i] = (vector){0};
        for (long k = 0; k < depth; k += LANES) {
            const float *y = b + j * b_column + k;
            UNROLLED for (int i = 0; i < LANES; i++, y += b_column) sums[i] += *(const vector *)(a + k) * *(const vector *)y;
        }
        // The sum of pair i takes the place of i, whose own pair is done, and pairs of those sums come next.
        UNROLLED for (int i = 0; i < LANES - 1; i++) {
            vector x = sums[2 * i % LANES], y = sums[(2 * i + 1) % LANES];
            sums[i] = SHUFFLE(x, y, EVERY_OTHER(0)) + SHUFFLE(x, y, EVERY_OTHER(1));
        }
        *(vector *)(c + j) = sums[LANES - 2];
    }
}

// The order of each sum is the same however the product is cut into tiles, and no stretch of it is longer than DEPTH.
static void product(float *tile, const Call *call, const float *a, const float *b, long rows, long columns) {
    float panel[DEPTH * WIDTH] __attribute__((aligned(64)));
    const long a_row = call->left.row, a_column = call->left.column, c_row = call->tile_width;
    int in_lanes = call->depth % LANES == 0 && call->columns % LANES == 0 && a_column == 1 && call->right.row == 1;
    if (in_lanes && !call->in_pairs && call->rows <= FEW_ROWS && call->depth <= LANES * DEPTH) {
        for (long i = 0; i < rows; i++) dots(tile + i * c_row, a + i * a_row, b, call->right.column, columns, call->depth);
        return;
    }
    for (long k = 0; k < call->depth; k += DEPTH)
        for (long j = 0; j < columns; j += WIDTH) {
            long depth = MIN(DEPTH, call->depth - k), width = MIN(WIDTH, columns - j), b_row = call->right.row;
            const float *from = b + k * b_row + j * call->right.column;
            if (call->right.column != 1 || width < WIDTH || rows > ROWS) {
                pack(panel, from, b_row, call->right.column, depth, width);
                from = panel, b_row = WIDTH;
            }
#define MAKE(size, count) \
    i += BLOCKS_FOR(call, size)( \
        tile + i * c_row + j, c_row, a + i * a_row + k * a_column, a_row, a_column, from, b_row, count, depth, !k)
            long i = 0;
            if (width <= LANES) MAKE(1_wide, rows);
            else if (VECTORS > 2 && width <= 2 * LANES) MAKE(2_wide, rows);
            if (rows - i >= ROWS) MAKE(full, rows % ROWS == 2 ? rows - 8 : rows);  // 4 + 4 is faster than 6 + 2
            if (rows - i >= 4) MAKE(of_4, rows - i);
            if (rows - i >= 2) MAKE(of_2, rows - i);
            if (rows - i) MAKE(of_1, 1);
        }
}

static int run_task(const Call *call, long task) {
    if (call->tasks == 1 && !call->depth) return call->kernel(call->pointers, 0, 0, 0, call->rows, 0, 1);
    long across = (call->columns + call->column_step - 1) / call->column_step;
    long down = (call->rows + call->row_step - 1) / call->row_step;
    long batch = task / (across * down), row = task / across % down * call->row_step;
    long column = task % across * call->column_step;
    long rows = MIN(call->row_step, call->rows - row), columns = MIN(call->column_step, call->columns - column);
    float tile[TILE] __attribute__((aligned(64)));
    if (call->depth) {
        const float *a = (float *)call->pointers[0] + batch * call->left.batch + row * call->left.row;
        const float *b = (float *)call->pointers[1] + batch * call->right.batch + column * call->right.column;
        product(tile, call, a, b, rows, columns);
    }
    return call->kernel(call->pointers, tile, batch, row, row + rows, column, column + columns);
}

// The caller takes tasks from the front and helpers from the back, so it never waits for a helper that has no core.
static struct {
    _Alignas(64) atomic_ulong untaken;  // the first in the low half, and one past the last in the high half
    _Alignas(64) atomic_long helped;
    _Alignas(64) atomic_int failed, asleep, allowed;
    atomic_flag in_use;
    const Call *call;
    fenv_t environment;
    long helpers;
    pthread_mutex_t lock;
    pthread_cond_t work;
} pool = {.in_use = ATOMIC_FLAG_INIT, .lock = PTHREAD_MUTEX_INITIALIZER, .work = PTHREAD_COND_INITIALIZER};

static int any_left(unsigned long untaken) { return (untaken & 0xffffffff) < untaken >> 32; }

static long take(int from_back) {
    unsigned long untaken = pool.untaken;
    while (any_left(untaken))
        if (atomic_compare_exchange_weak(&pool.untaken, &untaken, from_back ? untaken - (1ul << 32) : untaken + 1))
            return from_back ? (long)(untaken >> 32) - 1 : (long)(untaken & 0xffffffff);
    return -1;
}

static void *help(void *number) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, 0);
    for (long idle = 0;; idle++) {
        long task = (long)number < pool.allowed ? take(1) : -1;
        if (task >= 0) {
            fesetenv(&pool.environment);  // which holds whether subnormal numbers are flushed
            if (run_task(pool.call, task)) pool.failed = 1;
            pool.helped++, idle = 0;
        } else if (idle < SPINS) {
            sched_yield();
        } else {
            pthread_mutex_lock(&pool.lock);
            pool.asleep++;
            pthread_cond_wait(&pool.work, &pool.lock);
            pool.asleep--;
            pthread_mutex_unlock(&pool.lock);
            idle = 0;
        }
    }
    return 0;
}

static int share(const Call *call, long threads) {
    for (pthread_t thread; pool.helpers < MIN(MIN(threads, MOST_THREADS), call->tasks) - 1; pool.helpers++)
        if (pthread_create(&thread, 0, help, (void *)pool.helpers)) break;
    long own = 0;
    int failed = 0;
    pool.call = call, pool.helped = 0, pool.failed = 0, pool.allowed = threads - 1;
    pool.untaken = (unsigned long)call->tasks << 32;
    if (pool.asleep) pthread_cond_broadcast(&pool.work);  // one that misses this only misses one call
    for (long task; (task = take(0)) >= 0; own++) failed |= run_task(call, task);
    for (long spins = 0; own + pool.helped < call->tasks; spins++)
        if (spins > SPINS) sched_yield();
    return failed | pool.failed;
}

// Makes the calls `repeats` times, each time with the next of the random draws. Returns 0, or 1 + the call that failed.
long run(const Call *calls, long count, long repeats, char *draw, const char *draws, long draw_bytes, long threads) {
    int shared = threads > 1 && !atomic_flag_test_and_set(&pool.in_use);
    if (shared) fegetenv(&pool.environment);
    long result = 0;
    for (long repeat = 0; repeat < repeats && !result; repeat++) {
        if (draw_bytes) memcpy(draw, draws + repeat * draw_bytes, draw_bytes);
        for (const Call *call = calls; call < calls + count && !result; call++) {
            int failed = 0;
            if (shared && call->shared && call->tasks > 1) failed = share(call, threads);
            else for (long task = 0; task < call->tasks; task++) failed |= run_task(call, task);
            if (failed) result = 1 + (call - calls);
        }
    }
    if (shared) atomic_flag_clear(&pool.in_use);
    return result;
}
