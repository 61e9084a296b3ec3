// State that the processes of one COMMPOOL_SIM_MACHINE share.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "common/posix.h"

namespace commpool::sim {

// A list of records in the machine's directory, which no other process can open while this object
// lives. Without a machine the list is this process's own. REQUIRES: the lock.
class MachineFile {
 public:
  explicit MachineFile(std::string name);

  // Empty at first.
  template <typename Record>
  std::vector<Record> Read() const {
    static_assert(std::is_trivially_copyable_v<Record>);
    const std::string bytes = ReadBytes();
    std::vector<Record> records(bytes.size() / sizeof(Record));
    bytes.copy(reinterpret_cast<char*>(records.data()), records.size() * sizeof(Record));
    return records;
  }

  template <typename Record>
  void Write(const std::vector<Record>& records) const {
    WriteBytes({reinterpret_cast<const char*>(records.data()), records.size() * sizeof(Record)});
  }

  bool shared() const { return static_cast<bool>(file_); }

 private:
  std::string ReadBytes() const;
  void WriteBytes(std::string_view bytes) const;

  std::string name_;
  Fd file_;
};

}  // namespace commpool::sim
