// Small files, read whole.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace commpool::daemon {

// Nullopt if there is no such file, or it belongs to a process that has ended. Throws on any other
// failure, which a stream would not tell from those: a lack of fds must not pass for a death.
// It stops soon after `most` bytes.
std::optional<std::string> ReadFile(const std::filesystem::path& path,
                                    std::size_t most = std::string::npos);

}  // namespace commpool::daemon
