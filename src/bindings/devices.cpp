#include "bindings/bindings.hpp"

namespace stepscope::bindings {

void bind_devices(nb::module_&, RecorderClass&) {}

}  // namespace stepscope::bindings
