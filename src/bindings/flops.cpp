#include "bindings/bindings.hpp"

namespace stepscope::bindings {

void bind_flops(nb::module_&, RecorderClass&) {}

}  // namespace stepscope::bindings
