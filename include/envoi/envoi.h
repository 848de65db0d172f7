#pragma once

#include "envoi/error.h"
#include "envoi/generation.h"
#include "envoi/model.h"
#include "envoi/profile.h"
#include "envoi/program.h"
#include "envoi/tensor.h"
