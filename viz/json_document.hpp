// The JSON library as the JSON and SARIF reports use it. It is slow to compile: include it in few files.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "viz/escape.hpp"

namespace gradsan::viz {

using Json = nlohmann::ordered_json;

inline std::string document_text(const Json& document) {
  return escape_json_controls(document.dump(2, ' ', false, Json::error_handler_t::replace)) + "\n";
}

}  // namespace gradsan::viz
