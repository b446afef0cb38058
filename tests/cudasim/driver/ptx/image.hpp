// What cuModuleLoadData is given: PTX, or a cubin in which -lineinfo has left a copy of the PTX.
#pragma once
#include <map>

#include "common.hpp"

namespace cudasim {

struct Image {
  std::string ptx;
  std::map<std::string, u32> registers;  // by kernel, as NVIDIA's assembler allotted them
  std::map<std::string, u32> stack_bytes;
};

Image read_image(const void* bytes);

}  // namespace cudasim
