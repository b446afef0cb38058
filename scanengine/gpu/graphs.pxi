# Loops whose steps are launches, replayed as CUDA graphs.

cdef enum:
    GRAPH_STEPS = 16  # so many steps make one graph
    GRAPH_REPLAYS = 4  # a graph is worth making if it is launched so many times
    GRAPHS_KEPT = 4  # for each loop: arguments and results take turns among a few addresses
    STREAM_NON_BLOCKING = 1
    CAPTURE_THREAD_LOCAL = 1

cdef struct Replay:  # a loop of launches
    int64_t steps
    int64_t clock  # the address of the number of steps done
    int64_t lag  # the register that tells a kernel how far past the clock its step is
    int64_t launches  # a list of registers

cdef struct Captured:
    void* executable
    int64_t launches, microseconds  # of one replay


cdef int64_t launch_step(const Replay* loop, int64_t* r, int64_t lag, int64_t stream) except -1 nogil:
    cdef int64_t at, launches = 0
    r[loop.lag] = lag
    for at in range(loop.launches):
        launches += launch(<const Launch*>&r[items(&loop.launches)[at]], r, stream)
    return launches


cdef class Graph:
    cdef Captured captured
    cdef int process

    cdef int capture(self, const Replay* loop, int64_t* r) except -1:
        """On a stream of its own, since the default stream cannot be captured."""
        cdef void* stream
        cdef void* graph = NULL
        cdef int64_t lag, queued = r[BACKLOG]
        cdef int status
        self.process = getpid()
        check_driver(cu_stream_create(&stream, STREAM_NON_BLOCKING))
        try:
            check_driver(cu_begin_capture(stream, CAPTURE_THREAD_LOCAL))
            try:
                for lag in range(GRAPH_STEPS):
                    self.captured.launches += launch_step(loop, r, lag, <int64_t>stream)
            finally:
                status = cu_end_capture(stream, &graph)
            check_driver(status or cu_graph_instantiate(&self.captured.executable, graph, 0))
        finally:
            if graph != NULL:
                cu_graph_destroy(graph)
            cu_stream_destroy(stream)
        self.captured.microseconds, r[BACKLOG] = r[BACKLOG] - queued, queued
        return 0

    def __dealloc__(self):
        if self.captured.executable != NULL and self.process == getpid():
            cu_graph_exec_destroy(self.captured.executable)  # one that is running is freed when it ends


cdef class Graphs:
    """A workspace's graphs. One serves again only if every grid and argument is as it was captured."""

    cdef dict of_loop

    def __init__(self):
        self.of_loop = {}

    cdef Captured find(self, const Replay* loop, int64_t* r) except *:
        cdef const Launch* kernel
        cdef int64_t at, argument
        r[loop.lag] = 0
        words = []
        for at in range(loop.launches):
            kernel = <const Launch*>&r[items(&loop.launches)[at]]
            words += [kernel.blocks, kernel.threads, kernel.shared_bytes]
            for argument in range(kernel.arguments):
                words.append(r[items(&kernel.arguments)[argument]])
        kept, key = self.of_loop.setdefault(<uintptr_t>loop, {}), tuple(words)
        cdef Graph graph = kept.pop(key, None)
        if graph is None:
            graph = Graph()
            with capturing:
                graph.capture(loop, r)
        kept[key] = graph
        if len(kept) > GRAPHS_KEPT:
            del kept[next(iter(kept))]
        return graph.captured


cdef int find_graph(void* graphs, const Replay* loop, int64_t* r, Captured* found) except -1 with gil:
    found[0] = (<Graphs>graphs).find(loop, r)
    return 0


cdef int set_clock(const Replay* loop, int64_t steps, int64_t stream) except -1 nogil:
    check_driver(cu_memset_words(loop.clock, <uint>steps, 1, <void*>stream))
    if <uint>steps == 0:
        check_driver(cu_memset_words(loop.clock + sizeof(uint), steps >> 32, 1, <void*>stream))
    return 0


cdef int64_t replay(const Replay* loop, int64_t* r, void* graphs) except -1 nogil:
    cdef Captured graph
    cdef int64_t at, lag, launches = 0, replays = loop.steps // GRAPH_STEPS
    if replays < GRAPH_REPLAYS:
        replays = 0
    else:
        find_graph(graphs, loop, r, &graph)
        for at in range(replays):
            set_clock(loop, at * GRAPH_STEPS, r[STREAM])
            check_driver(cu_graph_launch(graph.executable, <void*>r[STREAM]))
            launches += graph.launches
            r[BACKLOG] += graph.microseconds
            keep_pace(r)
    set_clock(loop, replays * GRAPH_STEPS, r[STREAM])
    for lag in range(loop.steps - replays * GRAPH_STEPS):
        launches += launch_step(loop, r, lag, r[STREAM])
        keep_pace(r)
    return launches
