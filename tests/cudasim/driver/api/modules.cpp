// Loading modules, and finding their kernels and variables.
#include "api/state.hpp"
#include "ptx/decoder.hpp"
#include "ptx/image.hpp"

using namespace cudasim;

namespace {

u64 initial_value(const Operand& item, Type type, const GlobalAddresses& addresses) {
  if (item.kind == Operand::List) refuse("a nested initialiser");
  if (item.kind != Operand::Name) return item.literal(type);
  if (!addresses.count(item.name)) refuse("the address of " + std::string(item.name) + " in an initialiser");
  return addresses.at(item.name) + item.value;
}

GlobalAddresses place_globals(const Syntax& syntax, Module& module) {
  GlobalAddresses addresses;
  for (const Variable& variable : syntax.variables) {
    if (variable.space != Space::Global) continue;
    Allocation& allocation = driver().memory.allocate(variable.size, false, module.owner);
    addresses[variable.name] = allocation.address;
    module.globals[std::string(variable.name)] = {allocation.address, variable.size};
    memset(allocation.bytes, 0, variable.size);
    for (size_t i = 0; i < variable.initial.size(); i++) {
      u64 value = initial_value(variable.initial[i], variable.type, addresses);
      memcpy(allocation.bytes + i * variable.type.bytes(), &value, variable.type.bytes());
    }
  }
  return addresses;
}

void load(Module& module, const void* bytes) {
  Image image = read_image(bytes);
  auto program = std::make_shared<Program>();
  program->ptx = std::move(image.ptx);
  Syntax syntax = parse(program->ptx);
  GlobalAddresses addresses = place_globals(syntax, module);
  for (const Function& function : syntax.functions) {
    if (function.is_kernel) program->kernels.push_back(decode(syntax, function, addresses));
  }
  for (Kernel& kernel : program->kernels) {
    kernel.hardware_registers = image.registers.at(kernel.name);
    kernel.hardware_stack_bytes = image.stack_bytes[kernel.name];
    int max_dynamic_shared = limits::shared_per_block - int(kernel.shared_bytes);
    module.functions[kernel.name] =
        driver().functions.add({module.owner, {program, &kernel}, max_dynamic_shared});
  }
}

void unload(CUmodule handle) {
  Module& module = driver().modules[handle];
  for (auto& [name, function] : module.functions) driver().functions.remove(function);
  for (auto& [name, place] : module.globals) driver().memory.release(place.first, false);
  driver().modules.remove(handle);
}

template <class Table>
auto find(const Table& table, const char* name) {
  require(name, "a null name");
  auto found = table.find(name);
  if (found == table.end()) fail(CUDA_ERROR_NOT_FOUND, "the module has no '%s'", name);
  return found->second;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return entry_point(Needs::Context, [&] {
    require(module && image, "a null module or image");
    CUmodule handle = driver().modules.add({current_context()});
    try {
      load(driver().modules[handle], image);
    } catch (...) {
      unload(handle);
      throw;
    }
    *module = handle;
  });
}

// The logs stay empty: the error string says why a load failed.
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count, CUjit_option* options,
                            void** values) {
  CUresult result = entry_point(Needs::Context, [&] {
    for (unsigned i = 0; i < count; i++) {
      if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
          options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) {
        values[i] = nullptr;
      } else if (options[i] != CU_JIT_INFO_LOG_BUFFER && options[i] != CU_JIT_ERROR_LOG_BUFFER) {
        refuse("JIT option " + std::to_string(options[i]));
      }
    }
  });
  return result ? result : cuModuleLoadData(module, image);
}

CUresult cuModuleUnload(CUmodule module) {
  return entry_point(Needs::Context, [&] { unload(module); });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return entry_point(Needs::Context, [&] { out(function) = find(driver().modules[module].functions, name); });
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule module, const char* name) {
  return entry_point(Needs::Context, [&] {
    auto place = find(driver().modules[module].globals, name);
    if (address) *address = place.first;
    if (size) *size = place.second;
  });
}
