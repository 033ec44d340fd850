// Saves a TensorFlow Lite network in Arm NN's own format.

#include <fstream>

#include <armnnSerializer/ISerializer.hpp>
#include <armnnTfLiteParser/ITfLiteParser.hpp>

extern "C" void convert(const char* tflite, const char* armnn) {
    auto parser = armnnTfLiteParser::ITfLiteParser::Create();
    auto serializer = armnnSerializer::ISerializer::Create();
    serializer->Serialize(*parser->CreateNetworkFromBinaryFile(tflite));
    std::ofstream file(armnn, std::ios::binary);
    serializer->SaveSerializedToStream(file);
}
