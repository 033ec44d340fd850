// Linked into the shim, this stands in for GpuAcc. It logs the options that Arm NN is given, treats the
// tuning file and the kernel cache as Arm NN's source does, and leaves the arithmetic to the real CpuRef.

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include <armnn/ArmNN.hpp>

using namespace armnn;

namespace {

// Arm NN's own definition of the function that calls this.
template <typename Function>
[[gnu::noinline]] Function* real() {
    Dl_info caller;
    dladdr(__builtin_return_address(0), &caller);
    return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

std::ofstream log() { return std::ofstream(std::getenv("STANDIN_GPU_LOG"), std::ios::app); }

std::string read(const std::string& path) {
    std::string word = "nothing";
    std::ifstream(path) >> word;
    return word;
}

BackendOptions::Var option(const std::vector<BackendOptions>& groups, const std::string& name) {
    for (const auto& group : groups) {
        for (size_t index = 0; group.GetBackendId() == "GpuAcc" && index < group.GetOptionCount(); ++index) {
            if (group.GetOption(index).GetName() == name) return group.GetOption(index).GetValue();
        }
    }
    throw Exception("GpuAcc was not given " + name);
}

struct : IDeviceSpec {
    BackendIdSet ids{"GpuAcc"};
    const BackendIdSet& GetSupportedBackends() const override { return ids; }
} devices;

const IDeviceSpec* real_devices;
int tuning_level;
std::string tuning_file;

}  // namespace

IRuntime* IRuntime::CreateRaw(const CreationOptions& options) {
    tuning_level = option(options.m_BackendOptions, "TuningLevel").AsInt();
    tuning_file = option(options.m_BackendOptions, "TuningFile").AsString();
    return real<IRuntime*(const CreationOptions&)>()(options);
}

void IRuntime::Destroy(IRuntime* runtime) {
    if (tuning_level) std::ofstream(tuning_file) << "level" << tuning_level;
    real<void(IRuntime*)>()(runtime);
}

const IDeviceSpec& IRuntime::GetDeviceSpec() const {
    real_devices = &real<const IDeviceSpec&(const IRuntime*)>()(this);
    return devices;
}

IOptimizedNetworkPtr armnn::Optimize(const INetwork& network, const std::vector<BackendId>& wanted,
                                     const IDeviceSpec&, const OptimizerOptionsOpaque& options,
                                     Optional<std::vector<std::string>&> messages) {
    if (wanted != std::vector<BackendId>{"GpuAcc"}) throw Exception("GpuAcc must be the only device");
    const std::string cache = option(options.GetModelOptions(), "CachedNetworkFilePath").AsString();
    const bool save = option(options.GetModelOptions(), "SaveCachedNetwork").AsBool();
    log() << "search=" << tuning_level << " tuning=" << read(tuning_file) << " kernels=" << read(cache)
          << " fp16=" << options.GetReduceFp32ToFp16()
          << " fast_math=" << option(options.GetModelOptions(), "FastMathEnabled").AsBool() << "\n";
    if (options.GetReduceFp32ToFp16() && std::getenv("STANDIN_GPU_WILL_NOT_NARROW")) {
        throw InvalidArgumentException("it cannot be narrowed");
    }
    if (!save && !cache.empty() && read(cache) != "compiled") throw Exception("the kernel cache is damaged");

    auto optimized = real<IOptimizedNetworkPtr(const INetwork&, const std::vector<BackendId>&, const IDeviceSpec&,
                                               const OptimizerOptionsOpaque&, decltype(messages))>()(
        network, {"CpuRef"}, *real_devices, options, messages);
    if (save && std::filesystem::exists(cache)) std::ofstream(cache) << "compiled";
    return optimized;
}
