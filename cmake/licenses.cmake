# A wheel carries the licences of the libraries whose headers are compiled into it.

# `headers` is the library's include folder: Debian's, Homebrew's or that of a fetched release.
function(envoi_carry_license name headers debian_package)
  if(NOT SKBUILD)
    return()
  endif()
  file(GLOB found ${headers}/LICENSE ${headers}/../LICENSE ${headers}/../opt/${name}/LICENSE
       ${headers}/../../nanobind-*.dist-info/licenses/LICENSE
       ${headers}/../share/doc/${debian_package}/copyright)
  if(NOT found)
    message(WARNING "The licence of ${name} was not found: add it before you pass this wheel on")
    return()
  endif()
  list(GET found 0 license)
  install(FILES ${license} DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME ${name})
  if(license MATCHES "copyright$")
    # Debian's notices only point to it.
    install(FILES /usr/share/common-licenses/Apache-2.0 DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
  endif()
endfunction()

# For a library whose licence is only the comment that opens a header.
function(envoi_carry_notice name header)
  if(NOT SKBUILD)
    return()
  endif()
  file(READ ${header} text)
  string(FIND "${text}" "#ifndef" end)
  string(SUBSTRING "${text}" 0 ${end} notice)
  file(WRITE ${PROJECT_BINARY_DIR}/licenses/${name} "${notice}")
  install(FILES ${PROJECT_BINARY_DIR}/licenses/${name} DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
endfunction()
