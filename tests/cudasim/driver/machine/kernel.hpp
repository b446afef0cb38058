// A kernel decoded for the interpreter. One instruction acts on up to 32 lanes at once.
#pragma once
#include <array>

#include "ptx/syntax.hpp"

namespace cudasim {

constexpr u32 warp_size = 32;
using Mask = u32;  // one bit per lane
constexpr Mask all_lanes = ~0u;

// One register, or one constant, across a warp. A reader takes only the low bits that its type has,
// so a writer may leave anything in the rest.
using Row = std::array<u64, warp_size>;

struct Slot {
  u32 index : 31;
  u32 is_constant : 1;
};

enum class Flow : u8 {
  Next,
  Yield,       // then let other threads run, since this one may be polling
  Branch,      // to `target`
  Switch,      // to `branch_targets[target + operand 0]`
  Barrier,     // wait for the block, counting into operand 0 the threads whose operand 1 is true
  Collective,  // wait for the lanes named by operand 0, then execute once for them all
  Exit,
};

// How a memory instruction takes part in the memory model.
struct Ordering {
  bool is_strong = false;  // atomic or volatile
  bool acquires = false;
  bool releases = false;
  bool within_block = false;
  bool is_read_only = false;  // through the non-coherent cache
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, Mask lanes);

struct Instruction {
  Handler execute = nullptr;
  Flow flow = Flow::Next;
  bool is_guarded = false;
  bool guard_negated = false;
  Slot guard = {};
  u32 target = 0;
  Space space = Space::Generic;
  Ordering ordering;
  u8 elements = 1;  // of a vector load or store
  u64 offset = 0;   // added to an address
  std::array<Slot, 15> operands = {};
  u32 line = 0;
  std::string_view text;
};

struct SpecialRegister {
  enum Kind { Thread, BlockSize, BlockIndex, GridSize, Lane, WarpIndex, LaneMask, Workspace } kind;
  u32 detail;  // an axis; for a lane mask, 1, 2 and 4 select the lanes below, at and above
  Slot slot = {};
};

struct Parameter {
  u32 offset, size;
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::vector<u32> branch_targets;
  std::vector<Row> constants;
  std::vector<SpecialRegister> special_registers;
  std::vector<Parameter> parameters;
  u32 parameter_bytes = 0;
  u32 shared_bytes = 0;
  u32 local_bytes = 0;
  u32 rows = 0;                // virtual registers
  u32 hardware_registers = 0;  // per thread on a GPU, which occupancy depends on
  u32 hardware_stack_bytes = 0;
  u32 max_threads = 0;
};

// Generic addresses: the high half says which space the low half is an offset into.
constexpr u64 window(Space space) {
  return space == Space::Global || space == Space::Generic ? 0 : (0x70ul + u64(space)) << 56;
}

}  // namespace cudasim
