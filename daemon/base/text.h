// Text from outside: labels from other processes, which end up in logs, errors and terminals, and
// what people type.
#pragma once

#include <string>
#include <string_view>

#include "common/failure.h"

namespace commpool::daemon {

// Throws kInvalidArgument, naming `what`, unless `label` is UTF-8 of at most kMaxLabelBytes.
void CheckLabel(std::string_view what, std::string_view label);

// Returns `text` with everything escaped that could forge a line or drive a terminal: control
// characters, changes of writing direction, and bytes that are not UTF-8. Applying it twice
// changes nothing more.
std::string Printable(std::string_view text);

// Printable(text) in double quotes.
std::string Quoted(std::string_view text);

// Without the spaces at its ends.
std::string_view Trimmed(std::string_view text);
// The same, in lower case.
std::string Folded(std::string_view text);

}  // namespace commpool::daemon
