#include "daemon/control/reflection.h"

#include <google/protobuf/descriptor.pb.h>
#include <grpc/status.h>

#include <algorithm>

#include "common/failure.h"
#include "daemon/base/text.h"

namespace commpool::daemon {
namespace {

using google::protobuf::FileDescriptor;

void SetNotFound(std::string_view what, Reflection::Response& response) {
  response.mutable_error_response()->set_error_code(GRPC_STATUS_NOT_FOUND);
  response.mutable_error_response()->set_error_message(Cat(Quoted(what), " is not known here"));
}

}  // namespace

Reflection::Reflection() {
  const std::string_view bytes = EmbeddedDescriptors();
  google::protobuf::FileDescriptorSet set;
  if (!set.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    throw Failure(Code::kInternal, "the embedded descriptors are damaged");
  }
  for (const google::protobuf::FileDescriptorProto& proto : set.file()) {
    const FileDescriptor* file = pool_.BuildFile(proto);
    if (file == nullptr) throw Failure(Code::kInternal, "cannot load ", proto.name());
    files_[proto.name()] = proto.SerializeAsString();
    for (int i = 0; i < file->service_count(); ++i) {
      services_.push_back(file->service(i)->full_name());
    }
  }
}

bool Reflection::Serves(std::string_view method) {
  return method == "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" ||
         method == "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";
}

Reflection::Response Reflection::Answer(const Request& request) const {
  Response response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  const auto answer_with = [&](const FileDescriptor* file, const std::string& asked) {
    file != nullptr ? AddWithImports(*file, response) : SetNotFound(asked, response);
  };
  switch (request.message_request_case()) {
    case Request::kListServices:
      for (const std::string& name : services_) {
        response.mutable_list_services_response()->add_service()->set_name(name);
      }
      break;
    case Request::kFileByFilename:
      answer_with(pool_.FindFileByName(request.file_by_filename()), request.file_by_filename());
      break;
    case Request::kFileContainingSymbol:
      answer_with(pool_.FindFileContainingSymbol(request.file_containing_symbol()),
                  request.file_containing_symbol());
      break;
    // The files are proto3, and have no extensions.
    case Request::kFileContainingExtension:
      SetNotFound(request.file_containing_extension().containing_type(), response);
      break;
    case Request::kAllExtensionNumbersOfType:
      if (const std::string& type = request.all_extension_numbers_of_type();
          pool_.FindMessageTypeByName(type) != nullptr) {
        response.mutable_all_extension_numbers_response()->set_base_type_name(type);
      } else {
        SetNotFound(type, response);
      }
      break;
    case Request::MESSAGE_REQUEST_NOT_SET:
      response.mutable_error_response()->set_error_code(GRPC_STATUS_UNIMPLEMENTED);
      response.mutable_error_response()->set_error_message("unknown kind of reflection request");
      break;
  }
  return response;
}

void Reflection::AddWithImports(const FileDescriptor& file, Response& response) const {
  auto& added = *response.mutable_file_descriptor_response()->mutable_file_descriptor_proto();
  const std::string& bytes = files_.at(file.name());
  if (std::find(added.begin(), added.end(), bytes) != added.end()) return;
  *added.Add() = bytes;
  for (int i = 0; i < file.dependency_count(); ++i) AddWithImports(*file.dependency(i), response);
}

}  // namespace commpool::daemon
