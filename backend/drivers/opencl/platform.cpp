#include "platform.h"

#include <CL/cl_ext.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <charconv>
#include <cstdio>
#include <map>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "timeline.h"

namespace pinion::drivers::opencl {
namespace {

// A platform that is installed, and the devices of it that the driver would use.
struct Candidate {
  cl_platform_id id = nullptr;
  std::string name;
  std::vector<cl_device_id> devices;
  bool has_gpu = false;
  std::string refusal;  // unless this is empty, why the platform is not used, and what to do
};

struct Platform {
  std::vector<Owned<cl_context>> contexts;
  std::vector<Device> devices;
};

std::atomic<const Platform*> current_platform = nullptr;
std::atomic<bool> forces_clblast = false;

// A device may be of several types.
bool is_a(cl_device_type type, cl_device_id id) {
  return (info<cl_device_type>(clGetDeviceInfo, id, CL_DEVICE_TYPE) & type) != 0;
}

bool has_extension(cl_device_id id, const std::string& name) {
  const auto all = info<std::string>(clGetDeviceInfo, id, CL_DEVICE_EXTENSIONS) + " ";
  return all.find(name + " ") != std::string::npos;
}

// Kernels are compiled from OpenCL C 1.2, use 64-bit integers, and share data with the host.
bool is_usable(cl_device_id id) {
  const auto has = [&](cl_device_info flag) {
    return info<cl_bool>(clGetDeviceInfo, id, flag) == CL_TRUE;
  };
  const auto text = [&](cl_device_info name) {
    return info<std::string>(clGetDeviceInfo, id, name);
  };
  return has(CL_DEVICE_AVAILABLE) && has(CL_DEVICE_COMPILER_AVAILABLE) &&
         has(CL_DEVICE_ENDIAN_LITTLE) && text(CL_DEVICE_OPENCL_C_VERSION) >= "OpenCL C 1.2" &&
         (text(CL_DEVICE_PROFILE) == "FULL_PROFILE" || has_extension(id, "cles_khr_int64"));
}

// Whether a version such as "22.3.6" is below major.minor. One of another form is not.
bool is_before(const std::string& version, std::pair<int, int> release) {
  const char* end = version.data() + version.size();
  std::pair<int, int> found;
  const auto [dot, error] = std::from_chars(version.data(), end, found.first);
  return error == std::errc() && dot != end &&
         std::from_chars(dot + 1, end, found.second).ec == std::errc() && found < release;
}

// Empty, unless the runtime is known to give wrong results.
std::string refusal_of(const std::string& platform, cl_device_id id) {
  const auto version = info<std::string>(clGetDeviceInfo, id, CL_DRIVER_VERSION);
  if (platform != "rusticl" || !is_before(version, {23, 2})) {
    return {};
  }
  return "is from Mesa " + version +
         ", whose clFinish does not wait for work that was already flushed, so results would be "
         "wrong. Install Mesa 23.2 or later, or another OpenCL driver";
}

Candidate examine(cl_platform_id id) {
  Candidate candidate;
  candidate.id = id;
  candidate.name = info<std::string>(clGetPlatformInfo, id, CL_PLATFORM_NAME);
  // A platform whose hardware is absent must not hide the others, whatever error it gives.
  cl_uint count = 0;
  if (clGetDeviceIDs(id, CL_DEVICE_TYPE_ALL, 0, nullptr, &count) != CL_SUCCESS || count == 0) {
    return candidate;
  }
  std::vector<cl_device_id>& devices = candidate.devices;
  devices.resize(count);
  check(clGetDeviceIDs(id, CL_DEVICE_TYPE_ALL, count, devices.data(), nullptr), "clGetDeviceIDs");
  candidate.refusal = refusal_of(candidate.name, devices.front());
  std::erase_if(devices, [&](cl_device_id device) {
    return !candidate.refusal.empty() || !is_usable(device);
  });
  candidate.has_gpu = std::ranges::any_of(
      devices, [](cl_device_id device) { return is_a(CL_DEVICE_TYPE_GPU, device); });
  if (candidate.has_gpu) {
    std::erase_if(devices, [](cl_device_id device) {
      return !is_a(CL_DEVICE_TYPE_GPU, device) && !is_a(CL_DEVICE_TYPE_ACCELERATOR, device);
    });
  }
  return candidate;
}

std::vector<Candidate> find_candidates() {
  cl_uint count = 0;
  const cl_int error = clGetPlatformIDs(0, nullptr, &count);
  if (error == CL_PLATFORM_NOT_FOUND_KHR || (error == CL_SUCCESS && count == 0)) {
    throw Failure(PINION_UNSUPPORTED,
                  "no OpenCL platform was found. Install your GPU's OpenCL driver, or PoCL "
                  "(pocl-opencl-icd) for the CPU, or use the driver 'host', which needs neither");
  }
  check(error, "clGetPlatformIDs");
  std::vector<cl_platform_id> ids(count);
  check(clGetPlatformIDs(count, ids.data(), nullptr), "clGetPlatformIDs");
  std::vector<Candidate> candidates(count);
  std::ranges::transform(ids, candidates.begin(), examine);
  return candidates;
}

std::string listed(const std::vector<Candidate>& candidates) {
  std::string list = "The platforms are";
  for (size_t index = 0; index < candidates.size(); ++index) {
    const size_t devices = candidates[index].devices.size();
    list += index == 0 ? " " : ", ";
    list += std::to_string(index) + ": '" + candidates[index].name + "' (";
    list += candidates[index].refusal.empty()
                ? std::to_string(devices) + (devices == 1 ? " device)" : " devices)")
                : "refused)";
  }
  return list;
}

std::string lowered(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

const Candidate& choose_default(const std::vector<Candidate>& candidates) {
  auto found = std::ranges::find_if(candidates, &Candidate::has_gpu);
  if (found == candidates.end()) {
    found = std::ranges::find_if(candidates, [](const auto& one) { return !one.devices.empty(); });
  }
  if (found == candidates.end()) {  // none is usable, and a refusal says best what to do
    found = std::ranges::find_if(candidates, [](const auto& one) { return !one.refusal.empty(); });
  }
  return found != candidates.end() ? *found : candidates.front();
}

// `wanted` is an index, or part of a name. Of several matches, choose_default() picks one.
Candidate choose_named(const std::vector<Candidate>& candidates, const std::string& wanted) {
  const bool is_index = wanted.find_first_not_of("0123456789") == std::string::npos;
  std::vector<Candidate> matches;
  for (size_t index = 0; index < candidates.size(); ++index) {
    if (is_index ? wanted == std::to_string(index)
                 : lowered(candidates[index].name).find(lowered(wanted)) != std::string::npos) {
      matches.push_back(candidates[index]);
    }
  }
  if (matches.empty()) {
    throw Failure(PINION_INVALID_ARGUMENT, "there is no OpenCL platform '" + wanted + "'. " +
                                               listed(candidates) +
                                               ". Give an index, or part of a name");
  }
  return choose_default(matches);
}

Device make_device(cl_context context, cl_device_id id) {
  return {
      .id = id,
      .context = context,
      .queue = Owned<cl_command_queue>(
          create("clCreateCommandQueue", clCreateCommandQueue, context, id, 0)),
      .name = info<std::string>(clGetDeviceInfo, id, CL_DEVICE_NAME),
      .memory_bytes = info<cl_ulong>(clGetDeviceInfo, id, CL_DEVICE_GLOBAL_MEM_SIZE),
      .max_buffer_bytes = info<cl_ulong>(clGetDeviceInfo, id, CL_DEVICE_MAX_MEM_ALLOC_SIZE),
      .max_group_size = info<size_t>(clGetDeviceInfo, id, CL_DEVICE_MAX_WORK_GROUP_SIZE),
      .is_cpu = is_a(CL_DEVICE_TYPE_CPU, id) && !is_a(CL_DEVICE_TYPE_GPU, id),
      .has_doubles = has_extension(id, "cl_khr_fp64"),
      .has_exact_division =
          (info<cl_device_fp_config>(clGetDeviceInfo, id, CL_DEVICE_SINGLE_FP_CONFIG) &
           CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0,
  };
}

// Opening a platform again gives the same contexts, so its kernels need not be built again.
const Platform& platform_for(const Candidate& chosen) {
  static auto& opened = *new std::map<cl_platform_id, Platform>;  // no lock: open() is serial
  if (const auto found = opened.find(chosen.id); found != opened.end()) {
    return found->second;
  }
  const cl_context_properties properties[] = {
      CL_CONTEXT_PLATFORM, reinterpret_cast<cl_context_properties>(chosen.id), 0};
  Platform platform;
  for (cl_device_id id : chosen.devices) {
    Owned<cl_context> context(
        create("clCreateContext", clCreateContext, properties, 1, &id, nullptr, nullptr));
    platform.devices.push_back(make_device(context.get(), id));
    platform.contexts.push_back(std::move(context));
  }
  for (const Device& device : platform.devices) {
    Timeline::open(device.context, device.queue.get());
  }
  return opened[chosen.id] = std::move(platform);
}

}  // namespace

PinionStatus open(const PinionConfig* config, int32_t* device_count) {
  return to_status([&] {
    std::optional<std::string> wanted;
    bool clblast = false;
    for (size_t index = 0; index < config->option_count; ++index) {
      const PinionOption& option = config->options[index];
      const std::string_view value = option.value;
      if (std::string_view(option.name) == "platform") {
        wanted = value;
      } else if (std::string_view(option.name) != "clblast") {
        throw Failure(PINION_INVALID_ARGUMENT, std::string("unknown option '") + option.name +
                                                   "'. The options are 'platform' and 'clblast'");
      } else if (value != "true" && value != "false") {
        throw Failure(PINION_INVALID_ARGUMENT, "the option 'clblast' must be true or false");
      } else {
        clblast = value == "true";
      }
    }
    const std::vector<Candidate> candidates = find_candidates();
    const Candidate chosen =
        wanted ? choose_named(candidates, *wanted) : choose_default(candidates);
    if (chosen.devices.empty()) {
      const std::string reason = chosen.refusal.empty()
                                     ? "has no device with a compiler for OpenCL C 1.2"
                                     : chosen.refusal;
      throw Failure(PINION_UNSUPPORTED, "the OpenCL platform '" + chosen.name + "' " + reason +
                                            ". " + listed(candidates));
    }
    current_platform = &platform_for(chosen);
    forces_clblast = clblast;
    *device_count = static_cast<int32_t>(chosen.devices.size());
  });
}

PinionStatus describe_device(int32_t device, PinionDeviceInfo* info) {
  return to_status([&] {
    const Device& described = device_at(device);
    (void)std::snprintf(info->name, sizeof(info->name), "%.63s", described.name.c_str());
    info->total_bytes = described.memory_bytes;
  });
}

bool always_uses_clblast() {
  return forces_clblast;
}

const Device& device_at(int32_t index) {
  const Platform* platform = current_platform;
  if (platform == nullptr || static_cast<size_t>(index) >= platform->devices.size()) {
    throw Failure(PINION_INVALID_ARGUMENT, "there is no OpenCL device " + std::to_string(index));
  }
  return platform->devices[index];
}

}  // namespace pinion::drivers::opencl
