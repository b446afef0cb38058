/* Products with packed weights, for the steps of a loop. Compiled once for each float type T.
 *
 * The weights are cut into panels two vectors wide, each stored row after row, so a tile reads
 * them straight through. A tile keeps ROWS x PANELS panels' worth of sums in registers.
 * The includer defines T, SE_VECTOR_BYTES and SE_TILE_ROWS.
 */

#define LANES ((i64)(SE_VECTOR_BYTES / sizeof(T)))
#define WIDTH (2 * LANES)
#define PREFETCH_ROWS 64

/* Left to itself GCC loads the weights again for each row, and then waits on loads and not on arithmetic. */
#if defined(__x86_64__) && !defined(__clang__) && SE_VECTOR_BYTES <= __BIGGEST_ALIGNMENT__
#define KEEP_IN_REGISTER(x) __asm__("" : "+v"(x))
#else
#define KEEP_IN_REGISTER(x) ((void)0)
#endif

typedef T vector __attribute__((vector_size(SE_VECTOR_BYTES), aligned(sizeof(T)), may_alias));

void se_pack(i64 k, i64 n, const T *b, i64 row_stride, i64 column_stride, T *packed, i64 part, i64 parts) {
    const i64 panels = (n + WIDTH - 1) / WIDTH;
    for (i64 panel = panels * part / parts; panel < panels * (part + 1) / parts; panel++) {
        const i64 columns = se_min(WIDTH, n - panel * WIDTH);
        const T *from = b + panel * WIDTH * column_stride;
        T *to = packed + panel * k * WIDTH;
        if (columns < WIDTH) memset(to, 0, sizeof(T) * k * WIDTH);
        if (column_stride == 1 && columns == WIDTH)
            for (i64 p = 0; p < k; p++) memcpy(to + p * WIDTH, from + p * row_stride, sizeof(T) * WIDTH);
        else /* a few rows at a time, so that a transposed matrix is read a cache line at a time */
            for (i64 first = 0; first < k; first += 64)
                for (i64 j = 0; j < columns; j++)
                    for (i64 p = first; p < se_min(first + 64, k); p++)
                        to[p * WIDTH + j] = from[p * row_stride + j * column_stride];
    }
}

/* One tile's operands. It adds `depth` terms to each sum; its panels lie `panel_stride` apart. */
typedef struct {
    i64 depth;
    const T *a, *b;
    T *c;
    i64 a_stride, panel_stride, c_stride;
    bool continues; /* whether c holds the sums so far */
} se_operands;

SE_INLINE void se_tile(const int ROWS, const int PANELS, const se_operands *tile) {
    const i64 a_stride = tile->a_stride, panel_stride = tile->panel_stride, c_stride = tile->c_stride;
    const T *a = tile->a, *b = tile->b, *const end = a + tile->depth;
    T *const c = tile->c;
    vector sums[SE_TILE_ROWS][8];
    SE_UNROLL for (int row = 0; row < ROWS; row++)
        SE_UNROLL for (int v = 0; v < 2 * PANELS; v++)
            sums[row][v] = tile->continues ? ((vector *)(c + row * c_stride))[v] : (vector){0};
    for (; a != end; a++, b += WIDTH) { /* not unrolled: GCC would then spill the sums */
        vector weights[8];
        SE_UNROLL for (int v = 0; v < 2 * PANELS; v++) {
            weights[v] = ((const vector *)(b + v / 2 * panel_stride))[v % 2];
            if (ROWS > 1) KEEP_IN_REGISTER(weights[v]);
        }
        if (ROWS > 3) __builtin_prefetch(b + PREFETCH_ROWS * WIDTH);
        SE_UNROLL for (int row = 0; row < ROWS; row++)
            SE_UNROLL for (int v = 0; v < 2 * PANELS; v++) sums[row][v] += a[row * a_stride] * weights[v];
    }
    SE_UNROLL for (int row = 0; row < ROWS; row++)
        SE_UNROLL for (int v = 0; v < 2 * PANELS; v++) ((vector *)(c + row * c_stride))[v] = sums[row][v];
}

/* A few rows take several panels at once, or their sums would wait on each other. */
#define PANELS_FOR(rows) ((rows) == 1 ? 4 : (rows) <= 3 ? 2 : 1)

static void se_any_tile(int rows, int panels, const se_operands *tile) {
#define TILE(ROWS, PANELS) \
    case 8 * ROWS + PANELS: if (ROWS <= SE_TILE_ROWS) se_tile(ROWS, PANELS, tile); break;
    switch (8 * rows + panels) {
        TILE(1, 4) TILE(2, 2) TILE(3, 2)
        TILE(1, 1) TILE(2, 1) TILE(3, 1) TILE(4, 1) TILE(5, 1) TILE(6, 1) TILE(7, 1) TILE(8, 1)
    }
}

/* The last panel of a matrix whose width is no multiple of it: go through a full-sized copy of c. */
static void se_edge_tile(int rows, i64 columns, se_operands tile) {
    T edge[SE_TILE_ROWS * WIDTH] = {0}, *const c = tile.c;
    const i64 c_stride = tile.c_stride;
    for (int i = 0; tile.continues && i < rows; i++) memcpy(edge + i * WIDTH, c + i * c_stride, sizeof(T) * columns);
    tile.c = edge, tile.c_stride = WIDTH;
    se_any_tile(rows, 1, &tile);
    for (int i = 0; i < rows; i++) memcpy(c + i * c_stride, edge + i * WIDTH, sizeof(T) * columns);
}

/* m rows of `block` against the panels from `first` to `end`, in tiles of nearly equal heights. */
static void se_block(int m, i64 n, se_operands block, i64 first, i64 end, bool backwards) {
    const int tiles = (m + SE_TILE_ROWS - 1) / SE_TILE_ROWS, least = m / tiles, taller = m % tiles;
    const i64 whole = se_min(end, n / WIDTH);
    for (i64 left = end - first; left > 0;) {
        const bool has_room = left >= PANELS_FOR(m) && (backwards ? first + left : end - left + PANELS_FOR(m)) <= whole;
        const int panels = has_room ? PANELS_FOR(m) : 1;
        const i64 panel = backwards ? first + left - panels : end - left;
        se_operands tile = block;
        tile.b += panel * block.panel_stride, tile.c += panel * WIDTH;
        for (int i = 0; i < tiles; i++) {
            const int rows = least + (i < taller);
            if (panel < whole) se_any_tile(rows, panels, &tile);
            else se_edge_tile(rows, n - panel * WIDTH, tile);
            tile.a += rows * tile.a_stride, tile.c += rows * tile.c_stride;
        }
        left -= panels;
    }
}

/* Every panel reads all of a block of a, so a block is kept small enough for the second-level cache. */
enum { BLOCK_ROWS = 8 * SE_TILE_ROWS, BLOCK_DEPTH = 4096 / sizeof(T) };

/* c = a @ b for this part's share of the columns, or of the rows where the columns are too few.
 * Odd steps take the panels backwards, and so begin with those that are still in the cache. */
void se_product(i64 m, i64 n, i64 k, const T *a, i64 a_stride, const T *packed, T *c, i64 c_stride, i64 step,
                i64 part, i64 parts) {
    const i64 panels = (n + WIDTH - 1) / WIDTH, blocks = (m + BLOCK_ROWS - 1) / BLOCK_ROWS;
    i64 first = 0, end = panels, first_block = 0, end_block = blocks;
    if (parts > panels && blocks > panels)
        first_block = blocks * part / parts, end_block = blocks * (part + 1) / parts;
    else
        first = panels * part / parts, end = panels * (part + 1) / parts;
    for (i64 row = first_block * BLOCK_ROWS; row < end_block * BLOCK_ROWS; row += BLOCK_ROWS)
        for (i64 done = 0; done == 0 || done < k; done += BLOCK_DEPTH) {
            const se_operands block = {
                se_min(BLOCK_DEPTH, k - done), a + row * a_stride + done, packed + done * WIDTH, c + row * c_stride,
                a_stride, k * WIDTH, c_stride, done > 0,
            };
            se_block(se_min(BLOCK_ROWS, m - row), n, block, first, end, step & 1);
        }
}
