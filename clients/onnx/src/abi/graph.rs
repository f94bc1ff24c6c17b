//! Copying one of the host's graphs into a [`Model`].

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::marker::PhantomData;
use std::path::Path;
use std::ptr::{null, null_mut};

use anyhow::Result;
use ort_sys::{OrtGraph, OrtNode, OrtOpAttr, OrtOpAttrType, OrtValueInfo};

use super::text;
use super::value::{tensor, type_and_sizes};
use crate::model::{Attribute, MOST_NUMBERS, Model, Node, Value, ValueId};
use crate::tensor::Type;

/// Calls a pair of functions, of which the first counts some pointers and the second lists them.
macro_rules! list {
    ($count:ident, $list:ident, $owner:expr) => {
        get!($count($owner)).and_then(|count| {
            let mut items = vec![null(); count];
            if count > 0 {
                call!($list($owner, items.as_mut_ptr(), count))?;
            }
            Ok(items)
        })
    };
}

/// Reads the host's objects, all of which are live for `'a`.
pub struct Reader<'a> {
    pub model: Model,
    /// The host's pointer for each of the model's nodes.
    pub nodes: Vec<*const OrtNode>,
    ids: HashMap<CString, ValueId>,
    host: PhantomData<&'a OrtGraph>,
}

impl<'a> Reader<'a> {
    pub fn read(graph: &'a OrtGraph) -> Result<Self> {
        // SAFETY: the graph is live, and so is all that it lists.
        unsafe {
            let path = text(get!(Graph_GetModelPath(graph))?);
            let name = Path::new(&path).file_name().map(|name| name.to_string_lossy().into_owned());
            let model = Model { name, operator_sets: operator_sets(graph)?, ..Model::default() };
            let nodes = list!(Graph_GetNumNodes, Graph_GetNodes, graph)?;
            let mut reader = Self { model, nodes, ids: HashMap::new(), host: PhantomData };
            for node in reader.nodes.clone() {
                reader.add_node(&*node)?;
            }
            let outputs = reader.values(list!(Graph_GetNumOutputs, Graph_GetOutputs, graph)?)?;
            for output in outputs.into_iter().flatten() {
                reader.model.values[output].is_output = true;
            }
            Ok(reader)
        }
    }

    /// A node's inputs and its outputs. It may be the node into which the whole graph was fused.
    pub fn operands(&mut self, node: &'a OrtNode) -> Result<[Vec<Option<ValueId>>; 2]> {
        // SAFETY: the node is live, and so is all that it lists.
        unsafe {
            let inputs = self.values(list!(Node_GetNumInputs, Node_GetInputs, node)?)?;
            Ok([inputs, self.values(list!(Node_GetNumOutputs, Node_GetOutputs, node)?)?])
        }
    }

    fn add_node(&mut self, node: &'a OrtNode) -> Result<()> {
        let [inputs, outputs] = self.operands(node)?;
        // SAFETY: the node is live, and so is all that it lists.
        let node = unsafe {
            let captured = list!(Node_GetNumImplicitInputs, Node_GetImplicitInputs, node)?;
            let attributes = list!(Node_GetNumAttributes, Node_GetAttributes, node)?;
            Node {
                operator: text(get!(Node_GetOperatorType(node))?),
                domain: text(get!(Node_GetDomain(node))?),
                version: get!(Node_GetSinceVersion(node))?,
                inputs,
                outputs,
                captured: self.values(captured)?.into_iter().flatten().collect(),
                attributes: attributes.iter().map(|&it| attribute(&*it)).collect::<Result<_>>()?,
                is_taken: !text(get!(Node_GetEpName(node))?).is_empty(),
            }
        };
        let Model { values, nodes, .. } = &mut self.model;
        node.reads().for_each(|value| values[value].consumers.push(nodes.len()));
        node.writes().for_each(|value| values[value].producer = Some(nodes.len()));
        nodes.push(node);
        Ok(())
    }

    /// # Safety
    /// Each pointer is live, or null for an operand that is left out.
    unsafe fn values(&mut self, infos: Vec<*const OrtValueInfo>) -> Result<Vec<Option<ValueId>>> {
        // SAFETY: the caller's promise.
        let infos = infos.into_iter().map(|info| unsafe { info.as_ref() });
        infos.map(|info| info.map(|info| self.id(info)).transpose()).collect()
    }

    fn id(&mut self, info: &OrtValueInfo) -> Result<ValueId> {
        // SAFETY: the value is live, and so is its name.
        let name = unsafe { CStr::from_ptr(get!(GetValueInfoName(info))?) };
        if !self.ids.contains_key(name) {
            self.ids.insert(name.to_owned(), self.model.values.len());
            self.model.values.push(Value { name: name.to_owned(), ..value(info)? });
        }
        Ok(self.ids[name])
    }
}

fn value(info: &OrtValueInfo) -> Result<Value> {
    let mut value = Value::default();
    // SAFETY: the value is live, and owns its type and its initializer.
    unsafe {
        // The host may not know a value's type, which is no error here.
        let type_info = get!(GetValueInfoTypeInfo(info)).unwrap_or_default();
        let Some(type_info) = type_info.as_ref() else { return Ok(value) };
        if let Some(tensor_info) = get!(CastTypeInfoToTensorInfo(type_info))?.as_ref() {
            (value.ty, value.sizes) = type_and_sizes(tensor_info)?;
        }
        value.is_constant = get!(ValueInfo_IsConstantInitializer(info))?;
        let is_large = value.shape().is_some_and(|it| it.iter().product::<usize>() > MOST_NUMBERS);
        if value.is_constant && value.ty != Type::Other && !is_large {
            // Its declared sizes may be vaguer than its real ones.
            let constant = tensor(get!(ValueInfo_GetInitializerValue(info))?)?;
            if constant.shape.iter().product::<usize>() <= MOST_NUMBERS {
                value.numbers = Some(constant.numbers()?);
            }
            value.sizes = constant.shape.into_iter().map(Some).collect();
        }
    }
    Ok(value)
}

fn attribute(attribute: &OrtOpAttr) -> Result<(String, Attribute)> {
    use OrtOpAttrType::*;
    let mut ty = ORT_OP_ATTR_UNDEFINED;
    // SAFETY: the attribute is live. A type that the host cannot name is left undefined.
    let name = unsafe {
        let _ = call!(OpAttr_GetType(attribute, &raw mut ty));
        text(get!(OpAttr_GetName(attribute))?)
    };
    let value = match ty {
        ORT_OP_ATTR_INT => Attribute::Integer(contents(attribute, ty)?[0]),
        ORT_OP_ATTR_INTS => Attribute::Integers(contents(attribute, ty)?),
        ORT_OP_ATTR_FLOAT => Attribute::Float(contents(attribute, ty)?[0]),
        ORT_OP_ATTR_STRING => {
            Attribute::Text(String::from_utf8_lossy(&contents(attribute, ty)?).into_owned())
        }
        _ => Attribute::Other,
    };
    Ok((name, value))
}

fn contents<T: bytemuck::Pod>(attribute: &OrtOpAttr, ty: OrtOpAttrType) -> Result<Vec<T>> {
    let mut bytes = 0;
    // SAFETY: the attribute is live. The first call has no room, so it only gives the size.
    unsafe {
        let _ = call!(ReadOpAttr(attribute, ty, null_mut(), 0, &raw mut bytes));
        let mut items = vec![T::zeroed(); bytes.div_ceil(size_of::<T>())];
        call!(ReadOpAttr(attribute, ty, items.as_mut_ptr().cast(), bytes, &raw mut bytes))?;
        Ok(items)
    }
}

fn operator_sets(graph: &OrtGraph) -> Result<Vec<(String, i64)>> {
    // SAFETY: the graph is live, and both lists have the length given.
    unsafe {
        let count = get!(Graph_GetNumOperatorSets(graph))?;
        let (mut domains, mut versions) = (vec![null(); count], vec![0; count]);
        call!(Graph_GetOperatorSets(graph, domains.as_mut_ptr(), versions.as_mut_ptr(), count))?;
        Ok(domains.into_iter().map(|domain| text(domain)).zip(versions).collect())
    }
}
