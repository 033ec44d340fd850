// A C interface to Arm NN, for ctypes. It takes no locks and checks no buffers: network.py does both.
//
// Each function that can fail returns null, or a message that stays valid until its thread's next call.

#include <cstdint>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include <armnn/ArmNN.hpp>
#include <armnnDeserializer/IDeserializer.hpp>
#include <armnnTfLiteParser/ITfLiteParser.hpp>

// These two are mirrored in shim.py.
struct LoadOptions {
    const char* path;
    const char* device;
    const char* cache_file;  // Empty for none.
    uint32_t threads;
    bool tflite;
    bool fp16;
    bool fast_math;
    bool save_cache;
};

struct TensorDescription {
    const char* name;
    const char* type;
    uint32_t rank;
    uint32_t shape[8];
    bool is_input;
};
static_assert(armnn::MaxNumOfTensorDimensions <= 8);

struct Binding {
    armnn::LayerBindingId id;
    std::string name;
    bool is_input;
    armnn::TensorInfo info;
};

struct Network {
    armnn::IRuntime* runtime;
    armnn::NetworkId id;
    std::vector<Binding> bindings;
    bool computes_in_fp16;
};

namespace {

thread_local std::string message;

// An exception that crossed into Python would abort the process.
template <typename Action>
const char* guarded(Action action) noexcept {
    try {
        action();
        return nullptr;
    } catch (const std::exception& error) {
        message = error.what();
    } catch (...) {
        message.clear();
    }
    return message.empty() ? "an unknown error" : message.c_str();
}

// Finds inputs and outputs in the network itself, since the deserializer cannot list them.
struct BindingFinder : armnn::IStrategy {
    std::vector<Binding> bindings;
    bool computes_in_fp16 = false;
    bool has_fp16_weights = false;

    void ExecuteStrategy(const armnn::IConnectableLayer* layer, const armnn::BaseDescriptor&,
                         const std::vector<armnn::ConstTensor>&, const char* name,
                         const armnn::LayerBindingId id) override {
        if (layer->GetNumOutputSlots() &&
            layer->GetOutputSlot(0).GetTensorInfo().GetDataType() == armnn::DataType::Float16) {
            (layer->GetType() == armnn::LayerType::Constant ? has_fp16_weights : computes_in_fp16) = true;
        }
        if (layer->GetType() == armnn::LayerType::Input) {
            bindings.push_back({id, name, true, layer->GetOutputSlot(0).GetTensorInfo()});
            bindings.back().info.SetConstant();
        } else if (layer->GetType() == armnn::LayerType::Output) {
            bindings.push_back({id, name, false, layer->GetInputSlot(0).GetConnection()->GetTensorInfo()});
        }
    }
};

armnn::OptimizerOptionsOpaque optimizer_options(const LoadOptions& options, bool narrow) {
    armnn::OptimizerOptionsOpaque optimizer;
    optimizer.SetReduceFp32ToFp16(narrow);
    // Each device reads only the options under its own name.
    optimizer.AddModelOption({"GpuAcc",
                              {{"FastMathEnabled", options.fast_math},
                               {"SaveCachedNetwork", options.save_cache},
                               {"CachedNetworkFilePath", std::string(options.cache_file)}}});
    optimizer.AddModelOption(
        {"CpuAcc", {{"FastMathEnabled", options.fast_math}, {"NumberOfThreads", options.threads}}});
    return optimizer;
}

Network* load(armnn::IRuntime& runtime, const armnn::INetwork& parsed, const LoadOptions& options) {
    BindingFinder finder;
    parsed.ExecuteStrategy(finder);
    auto network = std::make_unique<Network>(Network{&runtime, 0, std::move(finder.bindings), finder.computes_in_fp16});

    // With one device in the list, a layer that it cannot run is an error and not a fall back.
    std::vector<std::string> reasons;
    armnn::IOptimizedNetworkPtr optimized(nullptr, nullptr);
    const auto optimize = [&](bool narrow) {
        optimized = armnn::Optimize(parsed, {options.device}, runtime.GetDeviceSpec(),
                                    optimizer_options(options, narrow),
                                    armnn::Optional<std::vector<std::string>&>(reasons));
    };
    try {
        try {
            optimize(options.fp16 && !finder.computes_in_fp16);
        } catch (const armnn::InvalidArgumentException&) {
            // Arm NN may refuse to narrow a network whose weights are narrow already.
            if (!options.fp16 || !finder.has_fp16_weights) throw;
            optimize(false);
        }
    } catch (const armnn::Exception&) {
        if (reasons.empty()) throw;
    }
    if (!optimized) throw std::runtime_error(reasons.empty() ? "optimising failed" : reasons.front());

    std::string reason;
    if (runtime.LoadNetwork(network->id, std::move(optimized), reason) != armnn::Status::Success) {
        throw std::runtime_error(reason);
    }
    return network.release();
}

}  // namespace

extern "C" {

const char* twinlens_version() noexcept { return ARMNN_VERSION; }

// `least` is a LogSeverity, or negative for no log. It goes to standard output.
const char* twinlens_log(int least) noexcept {
    return guarded([&] {
        armnn::ConfigureLogging(least >= 0, false, least >= 0 ? armnn::LogSeverity(least) : armnn::LogSeverity::Fatal);
    });
}

const char* twinlens_open_runtime(int tuning_level, const char* tuning_file,
                                  armnn::IRuntime** runtime) noexcept {
    return guarded([&] {
        armnn::IRuntime::CreationOptions options;
        options.m_DynamicBackendsPath = PLUGIN_FOLDER;
        options.m_BackendOptions.push_back(
            {"GpuAcc", {{"TuningLevel", tuning_level}, {"TuningFile", std::string(tuning_file)}}});
        *runtime = armnn::IRuntime::CreateRaw(options);
    });
}

// This is when Arm NN writes the tuning file.
const char* twinlens_close_runtime(armnn::IRuntime* runtime) noexcept {
    return guarded([&] { armnn::IRuntime::Destroy(runtime); });
}

const char* twinlens_has_device(const armnn::IRuntime* runtime, const char* device, bool* found) noexcept {
    return guarded([&] { *found = runtime->GetDeviceSpec().GetSupportedBackends().count(device) > 0; });
}

const char* twinlens_load(armnn::IRuntime* runtime, const LoadOptions* options, Network** network) noexcept {
    return guarded([&] {
        // Each parser outlives the load, because its network may point into its buffers.
        if (options->tflite) {
            auto parser = armnnTfLiteParser::ITfLiteParser::Create();
            *network = load(*runtime, *parser->CreateNetworkFromBinaryFile(options->path), *options);
        } else {
            std::ifstream file(options->path, std::ios::binary);
            if (!file) throw std::runtime_error("the file cannot be read");
            auto parser = armnnDeserializer::IDeserializer::Create();
            *network = load(*runtime, *parser->CreateNetworkFromBinary(file), *options);
        }
    });
}

const char* twinlens_unload(Network* network) noexcept {
    return guarded([&] {
        std::unique_ptr<Network> owned(network);
        if (owned->runtime->UnloadNetwork(owned->id) != armnn::Status::Success) {
            throw std::runtime_error("the network did not unload");
        }
    });
}

bool twinlens_computes_in_fp16(const Network* network) noexcept { return network->computes_in_fp16; }

size_t twinlens_tensor_count(const Network* network) noexcept { return network->bindings.size(); }

const char* twinlens_describe(const Network* network, size_t index, TensorDescription* tensor) noexcept {
    return guarded([&] {
        const Binding& binding = network->bindings.at(index);
        const armnn::TensorShape& shape = binding.info.GetShape();
        *tensor = {binding.name.c_str(), armnn::GetDataTypeName(binding.info.GetDataType()),
                   shape.GetNumDimensions(), {}, binding.is_input};
        for (uint32_t axis = 0; axis < tensor->rank; ++axis) tensor->shape[axis] = shape[axis];
    });
}

// `buffers` has one entry for each tensor, in the order of twinlens_describe.
const char* twinlens_run(Network* network, void* const* buffers) noexcept {
    return guarded([&] {
        armnn::InputTensors inputs;
        armnn::OutputTensors outputs;
        for (const Binding& binding : network->bindings) {
            void* buffer = *buffers++;
            if (binding.is_input) {
                inputs.emplace_back(binding.id, armnn::ConstTensor(binding.info, buffer));
            } else {
                outputs.emplace_back(binding.id, armnn::Tensor(binding.info, buffer));
            }
        }
        if (network->runtime->EnqueueWorkload(network->id, inputs, outputs) != armnn::Status::Success) {
            throw std::runtime_error("the device reported a failure");
        }
    });
}

}  // extern "C"
