# Where each field of each record lies, for records.py to check its own against.

cdef enum:
    LONGEST_RECORD = 64


cdef dict flat(dict fields, str prefix=""):
    found = {}
    for name, x in fields.items():
        found |= flat(x, f"{prefix}{name}.") if isinstance(x, dict) else {prefix + name: x}
    return found


cdef dict layouts():
    """Read each struct from registers that hold their own numbers. Cython makes a dict of its fields."""
    cdef int64_t r[LONGEST_RECORD]
    r[:] = range(LONGEST_RECORD)
    structs = dict(
        Request=(<Request*>r)[0], Place=(<Place*>r)[0], Allreduce=(<Allreduce*>r)[0], Result=(<Result*>r)[0],
        Terms=(<Terms*>r)[0], Steps=(<Steps*>r)[0], Gemm=(<Gemm*>r)[0],
        Launch=(<Launch*>r)[0], Ranges=(<Ranges*>r)[0], Replay=(<Replay*>r)[0],
        Operand=(<Operand*>r)[0], Cublas=(<Cublas*>r)[0], Blas=(<Blas*>r)[0],
    )
    return {name: flat(fields) for name, fields in structs.items()}


LAYOUTS = layouts()
