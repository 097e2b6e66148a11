// What a transformers Trainer calls in every step, or in every step that it logs.
#include "bindings/training/live_figures.hpp"
#include "bindings/training/logger.hpp"
#include "bindings/training/wrappers.hpp"

namespace stepscope::bindings {
namespace {

using record::Recorder;

/// Of a callback's event, whose arguments are `args`, `state` and `control`.
nb::object global_step(const Arguments& event) {
  static const nb::handle kGlobalStep = interned("global_step");
  return nb::getattr(event.find(1, "state"), kGlobalStep);
}

class StepEndEvent : public Observer {
 public:
  explicit StepEndEvent(Recorder& recorder) : recorder_(recorder) {}

  void begin(const Arguments& event) override {
    recorder_.hooks().end_step(nb::cast<std::int64_t>(global_step(event)));
  }

 private:
  Recorder& recorder_;
};

class LogEvent : public Observer {
 public:
  /// `otherwise` gets the event if there is more in the logs than plain numbers.
  LogEvent(Logger& logger, nb::object otherwise)
      : logger_(logger), otherwise_(std::move(otherwise)) {}

  void begin(const Arguments& event) override {
    if (!logger_.log_for_framework(event.find(3, "logs"), global_step(event))) {
      otherwise_(*event.args(), **event.kwargs());
    }
  }

 private:
  Logger& logger_;
  nb::object otherwise_;
};

/// Around `Trainer.log`. By `on_log` the history is written and the integrations are served.
class FiguresInLogs : public Observer {
 public:
  FiguresInLogs(Recorder& recorder, steps::JobWatch* watch, nb::object job)
      : figures_(recorder, watch), job_(std::move(job)) {}

  // In place: the last of these dicts is also the metrics that train() returns.
  void begin(const Arguments& call) override {
    static const nb::handle kLoss = interned("loss");
    static const nb::handle kRuntime = interned("train_runtime");
    static const nb::handle kRanksPerBatch = interned("ranks_per_batch");
    const nb::handle given = call.find(0, "logs");
    if (!nb::isinstance<nb::dict>(given)) return;
    const auto logs = nb::borrow<nb::dict>(given);
    if (const bool is_last = logs.contains(kRuntime); is_last || logs.contains(kLoss)) {
      figures_.add_to(logs, is_last, nb::cast<std::int64_t>(nb::getattr(job_, kRanksPerBatch)));
    }
  }

 private:
  LiveFigures figures_;
  nb::object job_;
};

class OnError : public Observer {
 public:
  explicit OnError(nb::object callback) : callback_(std::move(callback)) {}

  void end(const Arguments& /*call*/, nb::handle error) override {
    if (error.is_valid()) callback_(error);
  }

 private:
  nb::object callback_;
};

}  // namespace

void bind_trainer(nb::module_& module) {
  nb::class_<StepEndEvent, Observer>(module, "StepEndEvent")
      .def(nb::init<Recorder&>(), nb::keep_alive<1, 2>());
  nb::class_<LogEvent, Observer>(module, "LogEvent")
      .def(nb::init<Logger&, nb::object>(), nb::keep_alive<1, 2>());
  nb::class_<FiguresInLogs, Observer>(module, "FiguresInLogs")
      .def(nb::init<Recorder&, steps::JobWatch*, nb::object>(), nb::arg(), nb::arg().none(),
           nb::arg(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
  nb::class_<OnError, Observer>(module, "OnError").def(nb::init<nb::object>());
}

}  // namespace stepscope::bindings
