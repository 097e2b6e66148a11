#include "analyze/step_extras.hpp"

#include "analyze/flops.hpp"
#include "analyze/throughput.hpp"

namespace stepscope::analyze {

StepExtras extras_of(const store::StepFigures& figures,
                     const store::StepCommunication* communication, const store::ProcessLog& log) {
  using store::StepField;
  const auto seconds = [](std::optional<std::int64_t> ns) {
    return ns ? std::optional(to_seconds(*ns)) : std::nullopt;
  };
  const auto on_device = [&](StepField field) {
    const bool is_timed = figures.get(StepField::device_idle_ns).has_value();
    return is_timed ? seconds(figures.or_zero(field)) : std::nullopt;
  };
  const Flops flops = flops_of(figures, log.flops.processor, log.ranks_per_batch());
  const bool talks = communication != nullptr;
  const store::CommunicationTimes times =
      talks ? communication->times : store::CommunicationTimes();
  return {flops.per_second,
          flops.mfu,
          on_device(StepField::device_data_ns),
          on_device(StepField::device_forward_ns),
          on_device(StepField::device_backward_ns),
          on_device(StepField::device_optimizer_ns),
          on_device(StepField::device_other_ns),
          on_device(StepField::device_idle_ns),
          talks ? std::optional(static_cast<double>(communication->bytes)) : std::nullopt,
          seconds(times.get(store::CommunicationField::in_flight_ns)),
          seconds(exposed_ns(times))};
}

}  // namespace stepscope::analyze
