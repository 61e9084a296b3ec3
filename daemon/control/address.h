// The control socket, as gRPC names it.
#pragma once

#include <cctype>
#include <filesystem>
#include <iomanip>
#include <string>

#include "common/failure.h"

namespace commpool::daemon {

// It is a URI, so a "?", "#" or "%" in the path must be encoded.
inline std::string GrpcAddress(const std::filesystem::path& socket) {
  std::string address = "unix:";
  for (const unsigned char byte : socket.native()) {
    if (std::isalnum(byte) != 0 || byte == '/' || byte == '.' || byte == '-' || byte == '_') {
      address += static_cast<char>(byte);
    } else {
      address += Cat("%", std::hex, std::setfill('0'), std::setw(2), int{byte});
    }
  }
  return address;
}

}  // namespace commpool::daemon
