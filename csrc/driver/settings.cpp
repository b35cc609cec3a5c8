#include "driver/settings.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <string>

#include "driver/environment.h"
#include "driver/host.h"
#include "driver/memory.h"

namespace npu::driver {
namespace {

constexpr size_t kLargestCapacity = size_t{512} << 30;  // sixteen of these still fit in a 47-bit address space

int read_installed_devices() {
  const Variable variable("TORCH_NPU_DEVICES");
  if (variable.text().empty()) return 2;
  const std::optional<int> count = parse_integer(variable.text());
  if (!count || *count < 0 || *count > kMaxDevices) variable.refuse("a number from 0 to 16");
  return *count;
}

size_t read_capacity(const chip::Chip& chip, size_t visible_devices) {
  // Half of what an address-space limit leaves stays with the host.
  const size_t addressable = free_address_space() / 2 / (std::max<size_t>(visible_devices, 1) * kAddressesPerByte);
  const Variable variable("TORCH_NPU_MEMORY");
  if (variable.text().empty()) {
    const size_t share = host_memory() / std::max(read_installed_devices(), 1);
    return std::max(std::min({share, chip.memory, addressable}) / kPageSize * kPageSize, kPageSize);
  }
  const std::optional<size_t> bytes = parse_bytes(variable.text());
  if (!bytes || *bytes < kPageSize || *bytes > kLargestCapacity) {
    variable.refuse("a size from 2MiB to 512GiB, such as 8GiB, 512mb, 8G or a number of bytes");
  }
  if (*bytes > addressable) {
    variable.refuse("at most " + format_bytes(addressable) + " under this process's address-space limit (ulimit -v)");
  }
  return *bytes;
}

}  // namespace

std::optional<size_t> parse_bytes(std::string_view text) {
  const std::string whole = normalized(text);
  double number = 0;
  const auto [end, error] = std::from_chars(whole.data(), whole.data() + whole.size(), number);
  if (error != std::errc() || !(number >= 0)) return std::nullopt;
  std::string unit = normalized(whole.substr(end - whole.data()));
  const size_t prefix = unit.empty() ? std::string_view::npos : std::string_view("kmgt").find(unit.front());
  if (prefix != std::string_view::npos) {
    number = std::ldexp(number, 10 * static_cast<int>(prefix + 1));
    unit.erase(0, unit.size() > 1 && unit[1] == 'i' ? 2 : 1);
  }
  if ((!unit.empty() && unit != "b") || number >= 0x1p63) return std::nullopt;
  return static_cast<size_t>(number);
}

std::vector<int> read_visible_devices() {
  const int installed = read_installed_devices();
  const Variable variable("ASCEND_RT_VISIBLE_DEVICES");
  std::vector<int> ids;
  if (!variable.is_set()) {
    ids.resize(installed);
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }
  // As on hardware, the list ends at the first id out of range, and one that does not ascend shows no device.
  for (std::string_view rest = variable.text(); !rest.empty();) {
    const std::string_view item = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(item.size() + 1, rest.size()));
    const std::optional<int> id = parse_integer(normalized(item));
    if (!id) variable.refuse("device numbers separated by commas, such as 0,1");
    if (*id < 0 || *id >= installed) break;
    if (!ids.empty() && *id <= ids.back()) return {};
    ids.push_back(*id);
  }
  return ids;
}

const chip::Chip& read_chip() {
  const Variable variable("TORCH_NPU_CHIP");
  if (variable.text().empty()) return chip::default_chip();
  std::string names;
  for (const chip::Chip& chip : chip::all_chips()) {
    const std::string name = normalized(chip.name);
    if (variable.text() == name || "ascend" + variable.text() == name) return chip;
    names += (names.empty() ? "" : ", ") + std::string(chip.name);
  }
  variable.refuse("one of " + names);
}

Settings read_settings() {
  const std::vector<int> ids = read_visible_devices();
  const chip::Chip& chip = read_chip();
  return {.physical_ids = ids,
          .capacity = read_capacity(chip, ids.size()),
          .chip = chip,
          .launch_blocking = read_switch("ASCEND_LAUNCH_BLOCKING"),
          .fallback_forbidden = read_switch("TORCH_NPU_FALLBACK_CPU_DISABLE"),
          .amx_forbidden = read_switch("TORCH_NPU_AMX_DISABLE")};
}

}  // namespace npu::driver
