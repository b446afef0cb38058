#include "ptx/image.hpp"

#include <elf.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace cudasim {
namespace {

template <class T>
T read_at(const char* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

class Cubin {
 public:
  explicit Cubin(const char* bytes) : bytes(bytes), header(read_at<Elf64_Ehdr>(bytes)) {
    require(header.e_machine == EM_CUDA, "the ELF image is not a cubin", CUDA_ERROR_INVALID_IMAGE);
  }

  // 90 for sm_90. The field moved in version 8 of the format.
  int architecture() const { return header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff; }

  std::string_view section(std::string_view name) const {
    const char* names = bytes + section_header(header.e_shstrndx).sh_offset;
    for (int i = 0; i < header.e_shnum; i++) {
      Elf64_Shdr candidate = section_header(i);
      if (name == names + candidate.sh_name) return {bytes + candidate.sh_offset, candidate.sh_size};
    }
    return {};
  }

  std::map<std::string, u32> registers() const { return by_kernel(0x2f); }
  std::map<std::string, u32> stack_bytes() const { return by_kernel(0x12); }

 private:
  // .nv.info is a list of records: a format, an attribute, then a 16-bit value or payload size.
  std::map<std::string, u32> by_kernel(char attribute) const {
    constexpr char with_payload = 4;
    std::map<std::string, u32> counts;
    std::string_view records = section(".nv.info"), symbols = section(".symtab"), names = section(".strtab");
    for (size_t at = 0; at + 4 <= records.size();) {
      const char* record = &records[at];
      at += 4 + (record[0] == with_payload ? read_at<u16>(record + 2) : 0);
      if (record[1] != attribute) continue;
      auto symbol = read_at<Elf64_Sym>(&symbols.at(read_at<u32>(record + 4) * sizeof(Elf64_Sym)));
      counts[&names.at(symbol.st_name)] = read_at<u32>(record + 8);
    }
    return counts;
  }

  Elf64_Shdr section_header(int index) const {
    return read_at<Elf64_Shdr>(bytes + header.e_shoff + index * header.e_shentsize);
  }

  const char* bytes;
  Elf64_Ehdr header;
};

// A file with no name on disk, so that a killed process leaves nothing behind.
struct MemoryFile {
  int descriptor = memfd_create("cudasim", MFD_CLOEXEC);

  ~MemoryFile() { close(descriptor); }

  std::string path() const {
    return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(descriptor);
  }

  std::string contents() const {
    std::string text(lseek(descriptor, 0, SEEK_END), 0);
    require(pread(descriptor, text.data(), text.size(), 0) >= 0, "read failed", CUDA_ERROR_OPERATING_SYSTEM);
    return text;
  }
};

// Like a real driver, hand PTX to NVIDIA's assembler: it validates, and it counts registers.
std::string assemble(const std::string& ptx) {
  MemoryFile input, output, log;
  require(write(input.descriptor, ptx.data(), ptx.size()) == ssize_t(ptx.size()), "write failed",
          CUDA_ERROR_OPERATING_SYSTEM);
  const char* toolkit = getenv("CUDASIM_TOOLKIT");
  std::string ptxas = toolkit ? std::string(toolkit) + "/bin/ptxas" : "ptxas";
  std::string input_path = input.path(), output_path = output.path();
  const char* command[] = {ptxas.c_str(), "-arch=sm_90",       input_path.c_str(),
                           "-o",          output_path.c_str(), nullptr};

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, log.descriptor, STDERR_FILENO);
  pid_t child;
  int error = posix_spawnp(&child, command[0], &actions, nullptr, const_cast<char**>(command), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error) fail(CUDA_ERROR_JIT_COMPILER_NOT_FOUND, "cannot run %s: %s", command[0], strerror(error));

  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (status == 0) return output.contents();
  std::string complaint = log.contents();
  bool too_new = complaint.find("Unsupported .version") != std::string::npos;
  fail(too_new ? CUDA_ERROR_UNSUPPORTED_PTX_VERSION : CUDA_ERROR_INVALID_PTX, "%s", complaint.c_str());
}

Image read_cubin(const Cubin& cubin) {
  if (cubin.architecture() != limits::major * 10 + limits::minor) {
    fail(CUDA_ERROR_NO_BINARY_FOR_GPU, "the cubin is for sm_%d, and the device is sm_90",
         cubin.architecture());
  }
  std::string ptx(cubin.section(".nv_debug_ptx_txt"));
  if (ptx.empty()) refuse("a cubin that holds no PTX; compile it with -lineinfo");
  std::replace(ptx.begin(), ptx.end(), '\0', '\n');
  return {ptx, cubin.registers(), cubin.stack_bytes()};
}

}  // namespace

Image read_image(const void* bytes) {
  auto text = static_cast<const char*>(bytes);
  if (strncmp(text, ELFMAG, SELFMAG) == 0) return read_cubin(Cubin(text));
  if (strncmp(text, "\x50\xed\x55\xba", 4) == 0) refuse("a fat binary; load a cubin or PTX");
  require(strstr(text, ".version"), "the image is neither a cubin nor PTX", CUDA_ERROR_INVALID_IMAGE);
  std::string assembled = assemble(text);
  Cubin cubin(assembled.c_str());
  return {text, cubin.registers(), cubin.stack_bytes()};
}

}  // namespace cudasim
