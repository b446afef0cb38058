// Number types, failures and the simulated device's limits.
#pragma once
#include <cuda.h>

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace cudasim {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using u128 = unsigned __int128;
using s128 = __int128;

// Thrown anywhere; an entry point turns it into its return code and error string.
struct Failure {
  CUresult code;
  std::string message;
};

[[noreturn, gnu::format(printf, 2, 3)]] void fail(CUresult code, const char* format, ...);

// For what a real driver does and this one does not. Also says so on stderr.
[[noreturn]] void refuse(std::string_view what);

inline void require(bool condition, const char* message, CUresult code = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) fail(code, "%s", message);
}

// A whole number from the environment, read at each use so that a test can change it.
u64 setting(const char* name, u64 fallback);

constexpr u64 round_up(u64 size, u64 alignment) { return (size + alignment - 1) / alignment * alignment; }

// Compute capability 9.0, from the table in the CUDA programming guide.
namespace limits {
constexpr int major = 9;
constexpr int minor = 0;
constexpr int threads_per_block = 1024;
constexpr int threads_per_multiprocessor = 2048;
constexpr int blocks_per_multiprocessor = 32;
constexpr int registers = 65536;
constexpr int shared_per_block = 48 * 1024;
constexpr int shared_per_block_opt_in = 227 * 1024;
constexpr int shared_per_multiprocessor = 228 * 1024;
constexpr int shared_reserved = 1024;
constexpr u32 block[3] = {1024, 1024, 64};
constexpr u32 grid[3] = {0x7fffffff, 65535, 65535};
inline int devices() { return setting("CUDASIM_DEVICES", 1); }
inline int multiprocessors() { return setting("CUDASIM_SMS", 132); }
inline u64 memory() { return setting("CUDASIM_MEMORY_MB", 4096) << 20; }
}  // namespace limits

// Fills whatever is undefined on a GPU. It reads as NaN in every float type.
constexpr u8 poison = 0xff;

}  // namespace cudasim
