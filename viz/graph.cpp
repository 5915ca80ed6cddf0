#include "viz/graph.hpp"

namespace gradsan::viz {

std::string graph_dot(const std::filesystem::path& /*trace*/, const Report& /*report*/,
                      const GraphOptions& /*options*/) {
  throw GraphError("drawing is not implemented yet");
}

}  // namespace gradsan::viz
