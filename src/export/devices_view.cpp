#include "export/devices_view.hpp"

#include <fmt/format.h>

#include <span>

#include "base/units.hpp"
#include "export/devices_text.hpp"
#include "export/table.hpp"

namespace stepscope::present {
namespace {

using analyze::DeviceTime;
using analyze::DeviceUse;
using analyze::Summary;

constexpr std::size_t kMaxDevicesListed = 16;

void add_time(Json& time, const std::optional<DeviceTime>& device) {
  time["device_idle_s"] = or_null(device, &DeviceTime::idle_s);
  if (!device) return;
  for (store::PhaseId phase = 0; phase < store::kStepPhaseCount; ++phase) {
    time["device_phases_s"][store::kPhaseNames[phase]] = device->phases_s[phase];
  }
}

void add_memory(Json& json, const analyze::Memory& memory, std::optional<std::int64_t> reserved) {
  json["reserved_bytes"] = or_null(reserved);
  if (!memory.peak || !is_from_counters(memory)) return;
  json["peak_phase"] = json["at_peak_bytes"] = nullptr;
  for (const Category category : {Category::activations, Category::temporaries, Category::other}) {
    json["max_bytes"][store::name_of(category)] = nullptr;
  }
}

Json holders_json(const analyze::MemoryHolders& holders) {
  return {{"allocated", holders.allocated},
          {"cached", holders.cached},
          {"outside_allocator", or_null(holders.outside_allocator)},
          {"other_processes", or_null(holders.other_processes)},
          {"used", holders.used}};
}

Json device_json(const DeviceUse& use) {
  return {{"name", text_or_null(use.identity.name)},
          {"uuid", text_or_null(use.identity.uuid)},
          {"index", or_null(use.index)},
          {"utilization", or_null(use.utilization.value())},
          {"power_w", or_null(use.power_w.value())},
          {"energy_j", or_null(use.energy_j)},
          {"temperature_c", or_null(use.temperature_c)},
          {"throttled_s", use.throttling ? Json(use.throttling->total_s()) : Json()},
          {"memory_bytes", use.holders ? holders_json(*use.holders) : Json()}};
}

std::string time_table(const DeviceTime& time, bool color) {
  Table table("lrrl");
  table.add({{"Device time", Style::bold}, {"total", Style::dim}, {"share", Style::dim}});
  const auto add = [&](std::string_view name, double seconds, Style style) {
    table.add({{"  " + std::string(name)},
               {format_seconds(seconds)},
               {format_share(seconds, time.total_s())},
               {time.total_s() > 0 ? bar(seconds / time.total_s()) : "", style}});
  };
  for (store::PhaseId phase = 0; phase < store::kStepPhaseCount; ++phase) {
    add(store::kPhaseNames[phase], time.phases_s[phase], Style::cyan);
  }
  add("of all that, idle", time.idle_s, Style::dim);
  return table.render(color);
}

}  // namespace

void add_devices(Json& json, const Summary& summary) {
  const analyze::Devices& devices = summary.devices;
  add_time(json["time"], devices.time);
  add_memory(json["memory"], summary.memory, devices.reserved_bytes);
  for (std::size_t i = 0; i < summary.attempts.size(); ++i) {
    const auto found = devices.attempts.find(summary.attempts[i].number);
    add_time(json["attempts"][i]["time"],
             found != devices.attempts.end() ? std::optional(found->second) : std::nullopt);
  }
  for (std::size_t i = 0; i < summary.ranks.size(); ++i) {
    Json& rank = json["ranks"][i];
    const DeviceUse* use = devices.of_rank(summary.ranks[i].rank);
    add_time(rank["time"], use != nullptr ? use->time : std::nullopt);
    if (use != nullptr) add_memory(rank["memory"], summary.ranks[i].memory, use->reserved_bytes);
    rank["device"] = use != nullptr ? device_json(*use) : Json();
  }
}

std::vector<std::string> device_row(int rank, const DeviceUse& use) {
  return {std::to_string(rank),
          use.identity.name + (use.index ? fmt::format(" #{}", *use.index) : ""),
          or_dash(use.reserved_bytes, format_bytes),
          or_dash(use.utilization.value(), [](double share) { return format_percent(share, 1); }),
          or_dash(use.power_w.value(), [](double watts) { return fmt::format("{:.0f} W", watts); }),
          or_dash(use.energy_j, [](double joules) { return format_rate(joules / 3600) + " Wh"; }),
          or_dash(use.temperature_c, [](std::int64_t c) { return fmt::format("{} °C", c); }),
          use.throttling ? format_seconds(use.throttling->total_s()) : "-"};
}

std::string holders_phrase(const Summary& summary) {
  const int rank = summary.memory.peak ? summary.memory.peak->rank : summary.ranks.front().rank;
  const DeviceUse* use = summary.devices.of_rank(rank);
  if (use == nullptr || !use->holders) return {};
  const analyze::MemoryHolders& held = *use->holders;
  const std::string rest =
      held.outside_allocator && held.other_processes
          ? fmt::format("{} outside the allocator + {} other processes",
                        format_bytes(*held.outside_allocator), format_bytes(*held.other_processes))
          : format_bytes(held.used - held.allocated - held.cached) + " outside the allocator";
  return fmt::format(
      "{} in use{}{}: {} live + {} cached + {}", format_bytes(held.used),
      use->identity.total_bytes > 0 ? " of " + format_bytes(use->identity.total_bytes) : "",
      summary.world_size > 1 ? fmt::format(" on rank {}", rank) : "", format_bytes(held.allocated),
      format_bytes(held.cached), rest);
}

std::string devices_section(const Summary& summary, bool color) {
  const analyze::Devices& devices = summary.devices;
  if (devices.ranks.empty()) return {};
  Table table("llrrrrrr");
  std::vector<Table::Cell> titles{{"Devices", Style::bold}};
  for (const char* title : std::span(kDeviceColumns).subspan(1))
    titles.push_back({title, Style::dim});
  table.add(std::move(titles));
  std::size_t listed = 0;
  for (const auto& [rank, use] : devices.ranks) {
    if (listed++ == kMaxDevicesListed) break;
    std::vector<Table::Cell> cells;
    for (std::string& text : device_row(rank, use)) cells.push_back({std::move(text)});
    cells[0].text.insert(0, "  rank ");
    table.add(std::move(cells));
  }
  std::string text = table.render(color);
  if (const std::size_t count = devices.ranks.size(); count > kMaxDevicesListed) {
    text += fmt::format("  and {} more, in --json\n", count - kMaxDevicesListed);
  }
  if (const std::string holders = holders_phrase(summary); !holders.empty()) {
    text += wrap(holders, 2);
  }
  return devices.time ? time_table(*devices.time, color) + "\n" + text : text;
}

}  // namespace stepscope::present
