#pragma once

// The environment variables that shape the emulated machine. A value that cannot be read throws an error that names
// its variable.

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "chip/chips.h"

namespace npu::driver {

constexpr int kMaxDevices = 16;

struct Settings {
  std::vector<int> physical_ids;  // one per visible device
  size_t capacity;                // bytes per device
  chip::Chip chip;
  bool launch_blocking;
  bool fallback_forbidden;
  bool amx_forbidden;
};

// These read the environment on every call.
std::vector<int> read_visible_devices();
const chip::Chip& read_chip();
Settings read_settings();

// "8GiB", "512 mb", "1.5G" or plain bytes. Every unit is a power of 1024.
std::optional<size_t> parse_bytes(std::string_view text);

}  // namespace npu::driver
