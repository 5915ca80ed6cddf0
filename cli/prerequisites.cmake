# Under `pip install`, names all the missing libraries at once, and not the first among pages of output.
set(missing "")
foreach(pair
    boost/graph/adjacency_list.hpp=libboost-graph-dev
    boost/program_options.hpp=libboost-program-options-dev
    cblas.h=libopenblas-dev
    fmt/core.h=libfmt-dev
    nlohmann/json.hpp=nlohmann-json3-dev
    simdjson.h=libsimdjson-dev
    spdlog/spdlog.h=libspdlog-dev
    toml++/toml.h=libtomlplusplus-dev
    zlib.h=zlib1g-dev)
  string(REPLACE "=" ";" pair ${pair})
  list(GET pair 0 header)
  list(GET pair 1 package)
  unset(found)
  find_path(found ${header} PATH_SUFFIXES openblas NO_CACHE)
  if(NOT found)
    string(APPEND missing " ${package}")
  endif()
endforeach()
if(missing)
  message(FATAL_ERROR "Building gradsan needs more libraries. On Debian or Ubuntu, run:\n  sudo apt-get install${missing}")
endif()
